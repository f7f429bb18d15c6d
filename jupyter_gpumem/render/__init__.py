"""Results as text for a terminal, and as static HTML."""
