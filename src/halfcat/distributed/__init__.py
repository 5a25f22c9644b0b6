"""Joins and cuts across the ranks of a ``torch.distributed`` group, with sizes that differ between them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from halfcat.distributed.agreement import agree_on_gather, agree_on_scatter
from halfcat.distributed.moves import gather, recorded, scatter
from halfcat.distributed.wire import Wire
from halfcat.joins import UNSET

__all__ = ["all_gather_cat", "scatter_split"]


def all_gather_cat(
    x: torch.Tensor, dim: int = 0, group: dist.ProcessGroup | None = None, *, axis: int = UNSET
) -> torch.Tensor:
    """Join every rank's ``x`` along ``dim``, in rank order, on every rank. Their sizes on it may differ.

    The gradient of ``x`` is its part of the sum of all ranks' gradients, so every rank must run the
    backward pass. A mismatch between the ranks raises the same error on all of them.
    """
    wire = Wire(group)
    layout = agree_on_gather(wire, x, dim, axis)
    return recorded(x, gather, layout, wire, range(wire.size))


def scatter_split(
    x: torch.Tensor | None,
    sizes: Sequence[int] | None,
    dim: int = 0,
    src: int = 0,
    group: dist.ProcessGroup | None = None,
    *,
    axis: int = UNSET,
) -> torch.Tensor:
    """Cut the ``x`` of global rank ``src`` along ``dim``, and return this rank's piece, of its own size.

    ``sizes`` has one length for each rank of the group. Other ranks may give None for it and for ``x``.
    Gradients are gathered on ``src``, so every rank must run the backward pass.
    """
    wire = Wire(group)
    layout = agree_on_scatter(wire, x, sizes, dim, axis, src)
    # Another rank's x stays in the graph, since its history may hold a collective that src will enter.
    whole = x if isinstance(x, torch.Tensor) else torch.empty(0)
    return recorded(whole, scatter, layout, wire, [wire.global_ranks().index(src)])
