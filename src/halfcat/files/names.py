"""File names: the order of a join's inputs, shards that are missing, and the outputs of a split."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

from halfcat.files.messages import argument

_NUMBER = re.compile(r"(\d+)")
_SHARD = re.compile(r"(?P<before>.*?)(?P<number>\d+)(?P<after>[-_]of[-_](?P<count>\d+)(?!.*[-_]of[-_]\d).*)")
#: The start of the name of a file that one rank of ``torch.distributed.checkpoint`` wrote.
RANK_PREFIX = re.compile(r"^shard-(\d+)-(?=model-\d+-of-\d+\.safetensors$)")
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
                    f"names; add {argument('order', 'natural')} to sort by number, or "
                    f"{argument('order', 'given')} to keep this order"
                )


def series_of(name: str) -> str:
    """The same for names that differ only in their numbers."""
    return _NUMBER.sub("0", name)


def ordered(names: list[str], order: str | None) -> list[str]:
    if order == "natural":
        return sorted(names, key=_natural)
    if order is None:
        # Each series may have come from a glob of its own.
        series = defaultdict(list)
        for name in names:
            series[series_of(name)].append(name)
        for group in series.values() if len(series) == 1 else (names, *series.values()):
            _refuse_text_order(group)
    elif order != "given":
        raise ValueError(f"{argument('order')} must be natural or given, not {order!r}")
    return names


def missing_shard(names: Sequence[str]) -> str | None:
    """The first absent member of a series of names such as model-00001-of-00003, counted from 0 or 1.

    A series may be spread over folders, or lie in each of several, so every number must occur equally often.
    A rank writes only the numbers that it has tensors for, so the ranks' files count as one series.
    """
    places = {(folder, RANK_PREFIX.sub("", name)) for folder, name in map(os.path.split, names)}
    series: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for found in filter(None, (_SHARD.fullmatch(name) for _, name in places)):
        series[found.group("before", "after", "count")].append(found["number"])
    for (before, after, count), numbers in sorted(series.items()):
        seen = Counter(map(int, numbers))
        first, copies = int(0 not in seen), max(seen.values())
        for number in range(first, first + int(count)):
            if seen[number] < copies:
                return f"{before}{number:0{min(map(len, numbers))}}{after}"
    return None


def numbered(pattern: str, number: int) -> str:
    """``pattern`` with the number for each ``{}`` or ``{:03}``. Other braces are part of the name."""
    name, places = _PLACE.subn(lambda place: format(number, place[1] or ""), pattern)
    if not places:
        raise ValueError(f"the output pattern {pattern} needs {{}} or {{:03}} where the part's number goes")
    return name
