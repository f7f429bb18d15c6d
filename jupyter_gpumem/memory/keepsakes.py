"""The values that only an out-of-memory traceback holds, such as a model local to `train()`."""

from __future__ import annotations

import traceback
import types

from ..core import introspect
from ..core.shell import Shell
from . import elsewhere, paths, retained


def frames_of(error: BaseException | None) -> list[tuple[types.FrameType, int]]:
    """With their lines, outermost first, also those of the errors that it was raised from."""
    stacks = (introspect.read(BaseException, "__traceback__", e) for e in retained.causes(error))
    return [each for stack in stacks for each in traceback.walk_tb(stack)]


class Keepsakes:
    def __init__(self, _frameworks: object) -> None:
        self.error = 0  # its id, since it must not be kept alive
        self.places: dict[str, tuple[int, str]] = {}  # by variable: a frame's depth, and a path

    def rescue(self, shell: Shell) -> list[str]:
        """Give each of them its variable, and return the names."""
        errors = (failure.error for failure in retained.failures(shell))
        frames = frames_of(next((error for error in errors if id(error) == self.error), None))
        found = {}
        for name, (depth, path) in self.places.items() if frames else ():
            if place := paths.resolve(path, elsewhere.named_locals(frames[depth][0])):
                found[name] = place.value
        if taken := [
            name for name in found if shell.user_ns.get(name, found[name]) is not found[name]
        ]:
            raise ValueError(f"there is a variable {taken[0]} already; nothing was changed")
        shell.user_ns.update(found)
        return list(found)
