"""Pure functions that decide whose memory it is, what was left behind, and what may be ended."""
