"""Replaying a step on fake tensors. Import this only once PyTorch has been imported."""
