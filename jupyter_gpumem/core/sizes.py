"""Reading and writing amounts of memory. All units are binary."""

from __future__ import annotations

import math
import numbers
import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

MIB = 1 << 20
_UNITS = {"k": 1 << 10, "m": MIB, "g": 1 << 30, "t": 1 << 40}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_TERM = rf"({_NUMBER}) ?(seconds?|secs?|s|minutes?|mins?|m|hours?|hrs?|h|days?|d) ?"
_AMOUNT = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?)\s*(%|[a-z]*)", re.ASCII)
_LONGEST = 100  # characters
_EXAMPLES = "give a fraction (0.7), a percentage (70%), a size (8GB) or off"


def format_bytes(count: int | None) -> str:
    if count is None:
        return "unknown"
    if abs(count) >= 1023.5 * MIB:
        return f"{count / (1 << 30):.1f} GiB"
    if abs(count) >= 1023.5 * 1024:
        return f"{count / MIB:.0f} MiB"
    return f"{count / 1024:.0f} KiB" if abs(count) >= 1024 else f"{count} B"


def format_change(count: int) -> str:
    return ("+" if count >= 0 else "") + format_bytes(count)


def known_sum(figures: Sequence[int | None]) -> int | None:
    """Unknown if any figure is, or if there is none."""
    return sum(filter(None, figures)) if figures and None not in figures else None


@dataclass(frozen=True)
class Limit:
    """A cap for each GPU: a fraction of it, or else a size in bytes."""

    fraction: float = 1.0
    size: int | None = None

    def bytes_of(self, total: int) -> int:
        # Never 0, which several frameworks read as no cap.
        return max(1, int(self.fraction * total)) if self.size is None else min(self.size, total)

    def fraction_of(self, total: int) -> float:
        return self.fraction if self.size is None else min(1.0, self.size / total)

    def __str__(self) -> str:
        """Reading this back gives the same limit, to within a few bytes."""
        if self.size is None:
            return f"{self.fraction * 100:.10g}%"
        short = format_bytes(self.size)
        is_exact = self.size >= 2 * MIB and parse_limit(short) == self
        return short if is_exact else f"{self.size / MIB:.8g} MiB"


def parse_limit(value: object) -> Limit | None:
    """Read a limit as a person writes it. None is `off`; ValueError names a mistake."""
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        raise ValueError(f"{reprlib.repr(value)} is not a limit: {_EXAMPLES}")
    huge = isinstance(value, int) and abs(value) > 10**_LONGEST
    if huge or (isinstance(value, str) and len(value) > _LONGEST):
        raise ValueError(f"that is too long to be a limit: {_EXAMPLES}")
    text = str(value if isinstance(value, (str, int)) else float(value)).strip()
    if text.lower() in ("off", "none"):
        return None
    match = _AMOUNT.fullmatch(text.lower())
    number = float(match[1].replace(",", ".")) if match else math.nan
    if not match or not math.isfinite(number):
        raise ValueError(f"{text!r} is not a limit: {_EXAMPLES}")
    if number <= 0:
        raise ValueError(f"a limit of {text} leaves nothing to allocate; for no limit, use off")
    unit = match[2]
    if unit == "%":
        if number > 100:
            raise ValueError(f"{text} is more than the whole GPU; for all of it, use 100%")
        return Limit(number / 100)
    if not unit:
        if number > 1:
            likely = f"{text}% or {text}GB" if number <= 100 else f"{text}MiB"
            if number >= 2 * MIB:
                likely = f"{number / (1 << 30):.3g}GiB"
            raise ValueError(f"{text} is not a fraction between 0 and 1; did you mean {likely}?")
        return Limit(number)
    if not re.fullmatch("[kmgt](i?b?)", unit):
        raise ValueError(f"{text!r} has an unknown unit: use MiB, GiB or %")
    if re.fullmatch(r"[1-9]\d*,\d{3}", match[1]):
        whole, decimal = text.replace(",", ""), text.replace(",", ".")
        raise ValueError(f"{text!r} is ambiguous; did you mean {whole} or {decimal}?")
    size = int(min(number * _UNITS[unit[0]], 2.0**62))
    if size < 2 * MIB:
        raise ValueError(f"{text} is less than an allocator's smallest block, 2MiB")
    return Limit(size=size)


def parse_size(value: object) -> int:
    """A size with a unit, or from Python a number of bytes."""
    if type(value) is int and value >= MIB:
        return value
    if (
        isinstance(value, str)
        and len(value) <= _LONGEST
        and re.search(r"\d\s*[kmgt]", value.lower())
    ):
        limit = parse_limit(value)
        if limit and limit.size:
            return limit.size
    raise ValueError(f"{reprlib.repr(value)} is not a size: give one with its unit, as in 20GB")


def parse_duration(value: object) -> float | None:
    """Seconds, from a number of them or from text such as 90s, 30m, 2h or 1h30m."""
    if value is None:
        return None
    text = str(value).strip().lower()
    if not isinstance(value, bool) and len(text) <= _LONGEST:
        if re.fullmatch(_NUMBER, text):
            return float(text)
        if re.fullmatch(f"(?:{_TERM})+", text):
            return sum(float(count) * _SECONDS[unit[0]] for count, unit in re.findall(_TERM, text))
    raise ValueError(f"{reprlib.repr(value)} is not a time: give one as in 90s, 30m or 2h")


def join_duration(words: list[str], option: str) -> list[str]:
    """Make one word of an option's time, as in `--timeout 90 min` or `--timeout 1h 30m`."""
    for start, word in enumerate(words):
        if word.partition("=")[0] == option:
            first = start + (word == option)
            for end in range(min(len(words), first + 6), first + 1, -1):
                joined = " ".join(words[first:end])
                if re.fullmatch(f"(?:{option}=)?(?:{_TERM})+", joined.lower()):
                    return [*words[:first], joined, *words[end:]]
            break
    return words
