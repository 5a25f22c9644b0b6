"""Maps the arrays of a job's inputs into memory, each key's shards as one ``Shards``."""

from functools import cache
from typing import Any

import numpy as np

from halfcat.files import npy
from halfcat.files.inputs import Inputs
from halfcat.files.rules import RuleBook
from halfcat.files.stored import Stored
from halfcat.files.tensors import Tensor, whole_tensors
from halfcat.sources import Shards, map_file


def _rows(key: str, shards: list[Stored], tensor: Tensor) -> list[tuple[Stored, Any]]:
    """The arrays that hold the tensor's rows, in order, each with the index of its part."""
    strips = tensor.placement.strips
    if any(strip.axis for strip in strips):
        raise ValueError(
            f"{key!r} is sharded on dim {strips[0].axis}, so it cannot be mapped: convert it first"
        )
    if not strips:
        return [(shards[0]._replace(shape=tensor.shape), ...)]
    return [(shards[box.array], box.in_array()) for box in strips[0].boxes]


def mapped(inputs: Inputs) -> Any:
    tensors = whole_tensors(inputs, RuleBook((), 0))
    content = cache(map_file)

    def view(array: Stored) -> np.ndarray:
        file, offset, shape, element, fortran = array
        return np.ndarray(shape, element.numeric(), content(file.path), offset, order="F" if fortran else "C")

    found: dict[str, Any] = {}
    for key, tensor in tensors.items():
        shards = inputs.shards[key]
        if not tensor.shape:
            found[key] = view(shards[0])
            continue
        rows = _rows(key, shards, tensor)
        first = rows[0][0]
        for array, _ in rows:
            if array.element != first.element:
                raise ValueError(
                    f"{array.label(key)} is stored as {array.element.storage.str} and {first.label(key)} as "
                    f"{first.element.storage.str}, so they cannot be mapped as one: join them with cat"
                )
        found[key] = Shards([view(array)[part] for array, part in rows])
    return found[npy.KEY] if inputs.format is npy else found
