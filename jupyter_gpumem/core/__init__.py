"""What every other part uses: sizes, messages, arguments, text and faults."""
