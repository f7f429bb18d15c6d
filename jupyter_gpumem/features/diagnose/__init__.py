"""Why a cell ran out of memory: the facts in its kernel, the ranked causes, and the hint."""
