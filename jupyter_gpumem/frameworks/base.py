"""What every framework adapter provides."""

from .capabilities.allocator import Allocator
from .capabilities.arrays import Arrays
from .capabilities.errors import Errors
from .capabilities.limiting import Limiting
from .capabilities.tracing import Tracer


class Framework(Limiting, Allocator, Arrays, Errors):
    def __init__(self) -> None:
        self.tracer = Tracer()
