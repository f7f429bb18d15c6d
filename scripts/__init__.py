"""Set-up for the build, the demo and the tests."""
