"""The outside view: what the driver and the operating system say about GPU memory.

`nvml` and `processes` take readings, and the pure functions in `attribution` interpret them.
`processes.signals` is the one module that sends signals.
"""
