"""What an adapter can do for a framework, with one small base class for each capability."""
