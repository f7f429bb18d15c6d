"""Which cell, and which line, took the memory."""
