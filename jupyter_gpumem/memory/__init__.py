"""Finding what holds a kernel's GPU memory, and letting go of it."""
