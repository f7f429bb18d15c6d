"""Finding what holds the kernel's GPU memory, explaining it and releasing it."""
