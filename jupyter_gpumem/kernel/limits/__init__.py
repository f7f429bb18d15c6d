"""The limit, growth and the choice of GPUs."""
