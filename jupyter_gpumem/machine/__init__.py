"""The outside view: what the driver and the operating system say about GPU memory.

`nvml` and `processes` take readings. `listing`, `census` and `attribution` are pure functions
that turn readings into a `Snapshot`. `stopping` is the one module that sends signals.
"""
