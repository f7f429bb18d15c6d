"""Which GPU memory a cell or a thread can reach, found without running any of the user's code.

It is a guess, since code can find objects in ways that do not show. A wrong one costs only time.
"""

from __future__ import annotations

import ast
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...core import exclusive, introspect
from ...memory import elsewhere, paths, retained
from ...memory.search import Search, searching
from ...memory.walk import Key, Root
from ...runtime.context import Context

_SECONDS = 0.5
_DYNAMIC = {"globals", "locals", "vars", "eval", "exec"}
_DOTTED = re.compile(r"[^\W\d]\w*(?:\.\w+)*")
_EXPANDED = re.compile(r"\{[^{}]*\}|\$[\w.]+")
# These run in another process, or are ours. Only what IPython expands in their line is evaluated.
_NO_PYTHON = {"gpumem", "bash", "sh", "script", "writefile", "html", "markdown", "sx", "system"}
_NO_PYTHON |= {"pip", "conda", "env", "cd", "ls", "cat", "load_ext", "matplotlib", "tensorboard"}


def used_by(source: str) -> set[str]:
    """The paths that Python source reads, such as `trainer.state` or `losses['val']`."""
    try:
        pending: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError, RecursionError):  # such as a magic without its %
        return set(_DOTTED.findall(source))
    found = set()
    for node in pending:
        if (text := _magic(node)) is not None:
            found |= text
        elif (path := _path(node)) is not None:
            found.add(path)
        elif isinstance(node, ast.AugAssign) and (path := _path(node.target, stored=True)):
            found.add(path)
            pending.append(node.value)
        else:
            pending += ast.iter_child_nodes(node)
    return found


def _path(node: ast.AST, *, stored: bool = False) -> str | None:
    if not (stored or isinstance(getattr(node, "ctx", None), ast.Load)):
        return None
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (owner := _path(node.value)):
        return f"{owner}.{node.attr}"
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        owner = _path(node.value)
        return owner and f"{owner}[{node.slice.value!r}]"
    return None


def _magic(node: ast.AST) -> set[str] | None:
    """The paths in a magic or a shell command, as IPython has translated it."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None
    shell = node.func.value
    if not (isinstance(shell, ast.Call) and _path(shell.func) == "get_ipython"):
        return None
    words = [str(each.value) for each in node.args if isinstance(each, ast.Constant)]
    if node.func.attr in ("system", "getoutput"):
        words.insert(0, "system")
    name, line, body = [*words, "", "", ""][:3]
    if name in _NO_PYTHON:
        line, body = " ".join(_EXPANDED.findall(line)), body if name == "gpumem" else ""
    return set(_DOTTED.findall(line)) | used_by(body)


def of_cell(context: Context, text: str) -> set[Key]:
    shell: Any = context.shell
    used = used_by(shell.input_transformer_manager.transform_cell(text))
    variables = dict(shell.user_ns)
    if used & (_DYNAMIC - variables.keys()):
        starts = list(retained.variables(shell).values())
    else:
        starts = [value for path in used for value in _nearest(path, variables)]
    with searching(shell, context.frameworks, _SECONDS) as search:
        return _through_code(search, starts)


def _nearest(path: str, variables: dict[str, object]) -> Iterator[object]:
    """What is stored at a path, or else the last object on the way there."""
    if paths.head(path) in variables:
        steps = list(re.finditer(r"[.\[]|$", path))[: paths.MOST_STEPS]
        places = (paths.resolve(path[: step.start()], variables) for step in reversed(steps))
        yield next(filter(None, places), paths.Place(None)).value


def of_paths(context: Context, names: Sequence[str]) -> dict[str, set[Key]]:
    """What each path holds, as `why` counts it."""
    variables, found = retained.variables(context.shell), {}
    with searching(context.shell, context.frameworks, 60) as search:
        for name in names:
            paths.check_length(name)
            if (place := paths.resolve(name.removesuffix("[...]"), variables)) is None:
                raise ValueError(retained.no_such_path(name, variables))
            root = Root("variable", name, None)
            search.finish(search.walker.walk(root, [place.value]))
            found[name] = set(root.blocks)
    return found


def thread_has_tensors(context: Context, ident: int) -> bool:
    with searching(context.shell, context.frameworks, _SECONDS / 5) as search:
        starts: list[object] = []
        for frame in exclusive.stack(sys._current_frames().get(ident)):
            starts += elsewhere.locals_of(search, frame)
            starts += _globals_of(frame.f_code, frame.f_globals)
        return bool(_through_code(search, starts))


def _through_code(search: Search, starts: list[object]) -> set[Key]:
    """Also through the globals of the user's own functions, classes and modules."""
    root, seen, opened = Root("variable", "", None), dict[int, object](), set[int]()
    while starts:
        known = len(seen)
        if not search.finish(search.walker.walk(root, starts, seen)):
            break
        objects = [*starts, *list(seen.values())[known:]]
        objects += {id(type(each)): type(each) for each in objects}.values()
        fresh = [each for each in objects if _is_code(each) and id(each) not in opened]
        opened.update(map(id, fresh))
        starts = [value for each in fresh for value in _named_by(each)]
    return set(root.blocks)


def _is_code(value: object) -> bool:
    cls = type(value)
    return (
        cls is types.FunctionType or cls is types.ModuleType or introspect.is_subclass(cls, (type,))
    )


def _is_users(module: object) -> bool:
    is_loaded = type(module) is str and type(sys.modules.get(module)) is types.ModuleType
    return is_loaded and paths.is_users_module(str(module)) and "jupyter_gpumem" not in str(module)


def _named_by(value: Any) -> Iterable[object]:
    if type(value) is types.FunctionType:
        return _globals_of(value.__code__, value.__globals__)
    if type(value) is types.ModuleType:
        return list(vars(value).values()) if _is_users(vars(value).get("__name__")) else ()
    members = [introspect.read(type, "__dict__", base) for base in introspect.ancestors(value)]
    return [v for each in members if _is_users(each.get("__module__")) for v in each.values()]


def _globals_of(code: types.CodeType, namespace: Mapping[str, object]) -> list[object]:
    if not _is_users(namespace.get("__name__")):
        return []
    codes = [code]
    for each in codes:
        codes += (inner for inner in each.co_consts if type(inner) is types.CodeType)
    return [namespace[name] for each in codes for name in each.co_names if name in namespace]
