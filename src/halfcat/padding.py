"""``pad_stack``."""

from collections.abc import Iterable
from operator import index
from typing import Any, Literal

from halfcat.backends import inputs_of
from halfcat.dispatch import call
from halfcat.ops.pad import PADS, cached_fill

MAX_MULTIPLE = 2**40


def check_padding(side: str, multiple: int) -> None:
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    if not 1 <= index(multiple) <= MAX_MULTIPLE:
        raise ValueError(f"multiple must be from 1 to 2**40, not {multiple}")


def pad_stack(
    arrays: Iterable[Any],
    *,
    fill: Any = 0,
    side: Literal["left", "right"] = "right",
    multiple: int = 1,
    dtype: Any = None,
    out: Any = None,
    return_sizes: bool = False,
) -> Any:
    """Stack inputs of one rank and any sizes on a new first axis, padding each dim to the largest.

    ``multiple`` rounds up the inputs' first dim. ``return_sizes=True`` returns the pair of the result
    and an int64 table of the inputs' shapes, which is on the CPU.

    >>> hc.pad_stack([np.array([4, 5, 6]), np.array([7])], side="left")
    array([[4, 5, 6],
           [0, 0, 7]])
    """
    check_padding(side, multiple)
    inputs, backend = inputs_of(arrays)
    fill_array = cached_fill(backend, inputs[0], fill, dtype) if dtype is None or out is None else None
    result = call(PADS[side], backend, out, (inputs, fill_array, index(multiple), dtype, fill))
    if not return_sizes:
        return result
    shapes = [(0,) * (result.ndim - 1) if shape == (0,) else shape for shape in backend.shapes(inputs)]
    return result, backend.as_array(shapes, backend.int64)
