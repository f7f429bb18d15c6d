"""What a caller may do to a holder, and stopping one."""
