"""The shape rules of joins and cuts, and the errors that name what broke them.

The first five functions are also compiled into the builtins, so they use only indexing and
integers. Compiled code merely declines a bad call; the functions after them say what is wrong.
"""

from collections.abc import Callable, Sequence
from operator import index
from typing import Any

from halfcat.errors import AxisError, ShapeError

Shape = tuple[int, ...]
#: What errors call an input, given its position.
Namer = Callable[[int], str]
NO_AXIS = -1


def wrap_axis(dim: int, rank: int) -> int:
    """``dim`` counted from the front, or NO_AXIS if there is no such axis."""
    if dim < -rank or dim >= rank:
        return NO_AXIS
    return dim + rank if dim < 0 else dim


def is_skipped(shape: Any, rank: int) -> bool:
    """Whether ``cat`` passes over an input, as it does one of shape (0,)."""
    return rank == 1 and shape[0] == 0


def first_difference(shape: Any, needed: Any, rank: int, free_axis: int) -> int:
    """The first axis other than ``free_axis`` on which two shapes differ, or NO_AXIS."""
    for axis in range(rank):
        if shape[axis] != needed[axis] and axis != free_axis:
            return axis
    return NO_AXIS


def first_excess(shape: Any, room: Any, rank: int, free_axis: int) -> int:
    """The first axis other than ``free_axis`` on which ``shape`` is larger than ``room``, or NO_AXIS."""
    for axis in range(rank):
        if shape[axis] > room[axis] and axis != free_axis:
            return axis
    return NO_AXIS


def broadcasts(size: int, other: int) -> bool:
    return size == other or size == 1 or other == 1


def integer(value: Any) -> int:
    """``operator.index``, but a size that torch.compile or torch.export holds as a symbol stays one."""
    return value if type(value) is int or type(value).__name__ == "SymInt" else index(value)


def checked_axis(dim: int, rank: int, owner: str) -> int:
    axis = wrap_axis(dim if type(dim) is int else index(dim), rank)
    if axis == NO_AXIS:
        allowed = f"it must be from {-rank} to {rank - 1}" if rank else "there is no axis"
        raise AxisError(f"dim {dim} is out of range for {owner} of rank {rank}: {allowed}")
    return axis


def checked_axes(dim: Any, rank: int) -> Shape:
    """The distinct axes that an int or a sequence of them names, counted from the front."""
    named = dim if isinstance(dim, Sequence) else [dim]
    axes = tuple([checked_axis(one, rank, "the input") for one in named])
    if len(set(axes)) < len(axes):
        raise AxisError(f"dim {tuple(named)} names an axis twice")
    return axes


def _input(i: int) -> str:
    return f"input {i}"


def _check_ranks(numbered: list[tuple[int, Shape]], name: Namer = _input) -> None:
    first, needed = numbered[0]
    for i, shape in numbered:
        if len(shape) != len(needed):
            raise ShapeError(
                f"{name(i)} has rank {len(shape)}, but rank {len(needed)} is needed: "
                f"its shape is {shape} and that of {name(first)} is {needed}"
            )


def joined_shape(
    shapes: Sequence[Shape], dim: int, *, stack: bool, skip: bool = True, name: Namer = _input
) -> Shape:
    """The shape of a cat, or of a stack, of inputs of these shapes."""
    if not shapes:
        raise ShapeError("there are no inputs: a join needs at least one")
    kept = list(enumerate(shapes))
    if not stack:
        for i, shape in kept:
            if not shape:
                advice = "; stack takes scalars" if name is _input else ""
                raise ShapeError(f"{name(i)} has rank 0, but cat needs rank 1 or more{advice}")
        if skip:
            kept = [(i, shape) for i, shape in kept if not is_skipped(shape, len(shape))] or kept
    first, needed = kept[0]
    rank = len(needed)
    axis = checked_axis(dim, rank + stack, "the result" if stack else name(first))
    _check_ranks(kept, name)
    for i, shape in kept:
        wrong = first_difference(shape, needed, rank, NO_AXIS if stack else axis)
        if wrong != NO_AXIS:
            raise ShapeError(
                f"{name(i)} has size {shape[wrong]} in dim {wrong}, but size {needed[wrong]} is needed: "
                f"its shape is {shape} and that of {name(first)} is {needed}"
            )
    if stack:
        return (*needed[:axis], len(shapes), *needed[axis:])
    return (*needed[:axis], sum(shape[axis] for _, shape in kept), *needed[axis + 1 :])


def padded_shape(shapes: Sequence[Shape], multiple: int) -> Shape:
    """The least shape that holds each of these, with its first size rounded up to a multiple."""
    _check_ranks(list(enumerate(shapes)))
    largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    return (*(-(-size // multiple) * multiple for size in largest[:1]), *largest[1:])


def piece_shape(shape: Shape, axis: int, size: int, *, drop: bool) -> Shape:
    """The shape of a piece cut from ``shape``, with or without the cut axis."""
    return (*shape[:axis], *(() if drop else (size,)), *shape[axis + 1 :])


def checked_sizes(sizes: Sequence[int], extent: int) -> Shape:
    """``sizes`` as a tuple, if they are lengths that add up to ``extent``."""
    lengths = tuple([size if type(size) is int else integer(size) for size in sizes])
    if lengths and min(lengths) < 0:
        i = lengths.index(min(lengths))
        raise ShapeError(f"size {i} is {lengths[i]}, but sizes cannot be negative")
    if sum(lengths) != extent:
        raise ShapeError(f"the sizes add up to {sum(lengths)}, but the input has size {extent} on that dim")
    return lengths


def split_sizes(extent: int, length: int) -> Shape:
    """Pieces of ``length`` and a shorter last one. An empty axis gives one empty piece."""
    if length < 0 or (length == 0 and extent > 0):
        raise ShapeError(f"the piece length is {length}, but it must be positive to cut a size of {extent}")
    if extent == 0:
        return (0,)
    whole, rest = extent // length, extent % length
    return (length,) * index(whole) + ((rest,) if rest else ())


def chunk_sizes(extent: int, chunks: int) -> Shape:
    """At most ``chunks`` pieces, of ``extent / chunks`` rounded up. An empty axis gives them all."""
    if chunks <= 0:
        raise ShapeError(f"the number of chunks is {chunks}, but it must be positive")
    return split_sizes(extent, -(-extent // chunks)) if extent else (0,) * chunks
