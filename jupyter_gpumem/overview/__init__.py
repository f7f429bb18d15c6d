"""The outside and inside views put together, for the magics, the server and the terminal."""
