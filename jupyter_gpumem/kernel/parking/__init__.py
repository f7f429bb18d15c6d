"""Lending a kernel's GPU memory out: its tensors wait in RAM until the next cell."""
