"""File names: the order of the inputs of a join, and the numbered outputs of a split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

_NUMBER = re.compile(r"(\d+)")
_PLACE = re.compile(r"\{(?::(0\d{1,2})d?)?\}")


def _natural(name: str) -> list[str | int]:
    return [int(token) if i % 2 else token for i, token in enumerate(_NUMBER.split(name))]


def _as_locales_sort(name: str) -> str:
    """Most locales other than C ignore case and punctuation, and so put s10.npy before s1.npy."""
    return re.sub(r"[\W_]", "", name).casefold()


def _counts_down(first: list[str | int], second: list[str | int]) -> bool:
    for a, b in zip(first, second, strict=False):
        if a != b:
            return isinstance(a, int) and isinstance(b, int) and a > b
    return False


def _refuse_text_order(names: Sequence[str]) -> None:
    if any(all(key(a) <= key(b) for a, b in pairwise(names)) for key in (str, _as_locales_sort)):
        for i, pair in enumerate(pairwise(map(_natural, names))):
            if _counts_down(*pair):
                raise ValueError(
                    f"the order is ambiguous: {names[i]} comes before {names[i + 1]}, as a shell sorts "
                    "names; add --order natural to sort by number, or --order given to keep this order"
                )


def ordered(names: list[str], order: str | None) -> list[str]:
    if order == "natural":
        return sorted(names, key=_natural)
    if order is None:
        # Each series of names that differ only in their numbers may have come from a glob of its own.
        series = defaultdict(list)
        for name in names:
            series[_NUMBER.sub("0", name)].append(name)
        for group in series.values() if len(series) == 1 else (names, *series.values()):
            _refuse_text_order(group)
    elif order != "given":
        raise ValueError(f"--order must be natural or given, not {order!r}")
    return names


def numbered(pattern: str, number: int) -> str:
    """``pattern`` with the number for each ``{}`` or ``{:03}``. Other braces are part of the name."""
    name, places = _PLACE.subn(lambda place: format(number, place[1] or ""), pattern)
    if not places:
        raise ValueError(f"the output pattern {pattern} needs {{}} or {{:03}} where the part's number goes")
    return name
