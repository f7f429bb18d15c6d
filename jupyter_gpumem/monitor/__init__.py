"""The outside and inside views, put together in one snapshot."""
