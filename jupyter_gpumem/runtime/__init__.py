"""What a command runs in: a kernel's cell events, its shared state and its agent."""
