"""What jupyter_gpumem costs, beside its peers, on the simulated driver."""
