"""Before any data moves, the ranks share what they were given and all reach the same status on it.

A rank never raises over its own arguments until it has told the others, which would wait for ever.
"""

from collections.abc import Callable
from operator import index
from typing import Any, NamedTuple

import torch

from halfcat.core.shapes import Shape, checked_axis, checked_sizes, is_skipped, joined_shape
from halfcat.distributed.wire import Wire
from halfcat.errors import ShapeError
from halfcat.joins import UNSET, either_name


class Placement(NamedTuple):
    """A tensor, and each rank's size on the axis along which it is spread."""

    shape: Shape
    axis: int
    sizes: Shape
    dtype: torch.dtype
    device: torch.device
    records: bool  # whether gradients flow


def _dim(dim: int, alias: int) -> int:
    return index(dim if alias is UNSET else either_name(dim, alias))


def _describe(x: object, wire: Wire) -> dict[str, Any]:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a torch tensor, not a {type(x).__name__}")
    if x.layout is not torch.strided or x.is_nested or x.is_quantized:
        raise TypeError("x must be a dense tensor, not a sparse, nested or quantized one")
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"x must be a tensor with memory of its own, not a {type(x).__name__}")
    if x.device.type not in wire.devices:
        raise TypeError(f"x is on {x.device.type}, but the group sends from {' or '.join(wire.devices)}")
    dtype = str(x.dtype).removeprefix("torch.")
    return {"shape": x.shape, "dtype": dtype, "device": x.device.type, "grad": x.requires_grad}


def _shared(wire: Wire, describe: Callable[[], dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """Each rank's description of its call, by global rank."""
    try:
        mine = describe() | {"records": torch.is_grad_enabled()}
    except (TypeError, ValueError, RuntimeError) as error:
        mine = {"error": str(error)}
    calls = dict(zip(wire.global_ranks(), wire.share(mine), strict=True))
    for rank, call in calls.items():
        if "error" in call:
            raise TypeError(f"on rank {rank}: {call['error']}")
    _require_same(calls, "call", RuntimeError)
    return calls


def _require_same(calls: dict[int, dict[str, Any]], name: str, error: type[Exception]) -> None:
    (first, needed), *others = ((rank, call[name]) for rank, call in calls.items())
    for rank, value in others:
        if value != needed:
            raise error(f"rank {rank} has {name} {value}, but {needed} is needed, as on rank {first}")


def _agreed_axis(calls: dict[int, dict[str, Any]], shape: Shape) -> int:
    dims = {rank: {"dim": checked_axis(call["dim"], len(shape), "a tensor")} for rank, call in calls.items()}
    _require_same(dims, "dim", ShapeError)
    return dims.popitem()[1]["dim"]


def _records(calls: dict[int, dict[str, Any]]) -> bool:
    """If one rank needs gradients then all record them, because all must take part in the backward pass."""
    needy = [rank for rank, call in calls.items() if call.get("grad") and call["records"]]
    idle = [rank for rank, call in calls.items() if not call["records"]]
    if needy and idle:
        raise RuntimeError(f"rank {needy[0]} needs gradients, but they are disabled on rank {idle[0]}")
    return bool(needy)


def agree_on_gather(wire: Wire, x: torch.Tensor, dim: int, alias: int) -> Placement:
    calls = _shared(wire, lambda: {"call": "all_gather_cat", "dim": _dim(dim, alias), **_describe(x, wire)})
    ranks, shapes = list(calls), [tuple(call["shape"]) for call in calls.values()]
    shape = joined_shape(
        shapes, calls[ranks[0]]["dim"], stack=False, name=lambda i: f"the tensor on rank {ranks[i]}"
    )
    axis = _agreed_axis(calls, shape)
    _require_same(calls, "dtype", TypeError)
    _require_same(calls, "device", TypeError)
    sizes = tuple(0 if is_skipped(own, len(own)) else own[axis] for own in shapes)
    return Placement(shape, axis, sizes, x.dtype, x.device, _records(calls))


def agree_on_scatter(wire: Wire, x: Any, sizes: Any, dim: int, alias: int, src: int) -> Placement:
    def describe() -> dict[str, Any]:
        listed = None if sizes is None else [index(size) for size in sizes]
        call = {"call": "scatter_split", "dim": _dim(dim, alias), "src": index(src), "sizes": listed}
        return call | _describe(x, wire) if src == wire.global_ranks()[wire.rank] else call

    calls = _shared(wire, describe)
    _require_same(calls, "src", ValueError)
    if (source := calls.get(index(src))) is None:
        raise ValueError(f"src is {src}, which is not among the group's global ranks {list(calls)}")
    if len(source["sizes"] or ()) != wire.size:
        raise ShapeError(
            f"rank {src} has sizes {source['sizes']}, but one for each of {wire.size} ranks is needed"
        )
    stated = {rank: call for rank, call in calls.items() if call["sizes"] is not None}
    _require_same({src: source} | stated, "sizes", ShapeError)
    shape = tuple(source["shape"])
    axis = _agreed_axis(calls, shape)
    lengths = checked_sizes(source["sizes"], shape[axis])
    device = x.device if source is calls[wire.global_ranks()[wire.rank]] else torch.device(source["device"])
    return Placement(shape, axis, lengths, getattr(torch, source["dtype"]), device, _records(calls))
