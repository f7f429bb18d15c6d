"""The inside view: what only the kernel's own process can know or do.

The server loads this package by path into kernels whose environment lacks jupyter_gpumem.
So it uses the standard library alone, imports relatively, and runs on Python 3.9.
"""
