"""Files that ranks saved with torch's ``HuggingFaceStorageWriter``, which record their offsets."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable

from halfcat.core.shapes import Shape
from halfcat.files.messages import argument
from halfcat.files.names import RANK_PREFIX
from halfcat.files.stored import Contents

_OFFSETS, _VERSION = "DCP_SHARDING_INFO", "DCP_VERSION"


def take_offsets(name: str, contents: Contents) -> dict[str, Shape]:
    """Where each array starts in its whole tensor. The metadata that says so is removed from ``contents``."""
    contents.metadata.pop(_VERSION, None)
    try:
        entries = json.loads(contents.metadata.pop(_OFFSETS, "{}"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{_OFFSETS} in {name} is not JSON: {error}") from None
    if not isinstance(entries, dict):
        raise ValueError(f"{_OFFSETS} in {name} is not a JSON object")
    found = {}
    for key, entry in entries.items():
        if key not in contents.arrays:
            raise ValueError(f"{_OFFSETS} in {name} has offsets for {key!r}, which is not in that file")
        offsets = entry.get("saved_offsets") if isinstance(entry, dict) else None
        rank = len(contents.arrays[key].shape)
        if not isinstance(offsets, list) or [type(n) is int and n >= 0 for n in offsets] != [True] * rank:
            raise ValueError(
                f"{_OFFSETS} in {name} gives {key!r} the offsets {offsets}, not {rank} whole numbers"
            )
        found[key] = tuple(offsets)
    return found


def check_ranks(names: Iterable[str]) -> list[str]:
    """Refuse files without the other ranks' files beside them, and return warnings about absent ranks.

    The files do not record the whole shapes, so leaving out the last rank would leave no gap.
    """
    given, ranks = defaultdict(set), set()
    for folder, name in map(os.path.split, names):
        if found := RANK_PREFIX.match(name):
            given[os.path.normpath(folder)].add(name)
            ranks.add(int(found[1]))
    for folder, own in given.items():
        if others := sorted(filter(RANK_PREFIX.match, set(os.listdir(folder)) - own)):
            raise ValueError(
                f"{os.path.join(folder, others[0])} holds part of this checkpoint but is not an input: give "
                f"the folder, or add {argument('allow_missing', True)}"
            )
    absent = next((i for i, rank in enumerate(sorted(ranks), 1) if rank > i), None)
    return (
        [f"there is no shard-{absent:05} file: that rank saved nothing, or its file is lost"]
        if absent
        else []
    )
