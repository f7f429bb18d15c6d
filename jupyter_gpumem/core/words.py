"""Splitting a magic's line as a shell would, except that a path keeps the quotes of its keys."""

from __future__ import annotations

import re
import shlex

_LONGEST = 20_000  # characters
QUOTED = "'[^']*'" + '|"[^"]*"'


def without_comment(line: str) -> str:
    _check_length(line)
    return re.sub(f"({QUOTED})|#.*", r"\1", line).strip()


def split(line: str, *, at_commas: bool) -> list[str]:
    def protect(match: re.Match[str]) -> str:
        if match[0] == ",":
            return " " if at_commas else ","
        return shlex.quote(match[0]) if match[0][0] == "[" else match[0]

    _check_length(line)
    lexer = shlex.shlex(re.sub(rf"\[(?:{QUOTED})\]|{QUOTED}|,", protect, line), posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        return list(lexer)
    except ValueError:
        raise ValueError("a quotation mark is not closed") from None


def _check_length(line: str) -> None:
    if len(line) > _LONGEST:
        raise ValueError(f"this line has {len(line):,} characters, and the most is {_LONGEST:,}")
