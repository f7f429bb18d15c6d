"""Reading the process table, and signalling processes."""
