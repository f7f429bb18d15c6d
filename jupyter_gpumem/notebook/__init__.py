"""The magics, the functions and the widget: thin layers over the kernel and the monitor."""
