"""From the facts of an out-of-memory error to its causes and their remedies."""
