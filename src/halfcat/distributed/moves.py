"""The two moves of data between ranks, and their gradients, each of which is the other move."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from halfcat.backends.torch.backend import TORCH
from halfcat.core.shapes import Shape, piece_shape
from halfcat.cuts import split
from halfcat.distributed.agreement import Placement
from halfcat.distributed.wire import Wire
from halfcat.joins import cat
from halfcat.ops.copy import empty


def _blank(shape: Shape, layout: Placement) -> torch.Tensor:
    """In recycled memory where possible: the page faults of new memory cost as much as the transfer."""
    if torch.device(layout.device).type == "cpu":
        return empty(TORCH, shape, layout.dtype)
    return torch.empty(shape, dtype=layout.dtype, device=layout.device)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain if plain.is_contiguous() else split(plain, [len(plain)])[0]


def _shape_on(rank: int, layout: Placement) -> Shape:
    return piece_shape(layout.shape, layout.axis, layout.sizes[rank], drop=False)


def _pieces_are_dense(layout: Placement) -> bool:
    return math.prod(layout.shape[: layout.axis]) == 1


def gather(piece: torch.Tensor, layout: Placement, wire: Wire, holders: Sequence[int]) -> torch.Tensor:
    """Every rank's piece joined on each of ``holders``. The other ranks get a tensor with no elements."""
    piece = _dense(piece).view(_shape_on(wire.rank, layout))
    sends = dict.fromkeys(holders, piece)
    if wire.rank not in holders:
        wire.exchange(sends, {})
        return piece.new_empty(0)
    whole = _blank(layout.shape, layout)
    if _pieces_are_dense(layout):
        pieces = list(whole.split_with_sizes(layout.sizes, layout.axis))
        pieces[wire.rank].copy_(piece)
        wire.exchange(sends, dict(enumerate(pieces)))
        return whole
    pieces = [
        piece if rank == wire.rank else _blank(_shape_on(rank, layout), layout) for rank in range(wire.size)
    ]
    wire.exchange(sends, dict(enumerate(pieces)))
    return cat(pieces, layout.axis, out=whole)


def scatter(whole: torch.Tensor, layout: Placement, wire: Wire, holders: Sequence[int]) -> torch.Tensor:
    """This rank's piece of the sum of the wholes of ``holders``, added in rank order and rounded once."""
    shape = _shape_on(wire.rank, layout)
    pieces: Sequence[torch.Tensor] = ()
    if wire.rank in holders and _pieces_are_dense(layout):
        pieces = _dense(whole).split_with_sizes(layout.sizes, layout.axis)
    elif wire.rank in holders:
        pieces = split(whole.detach(), layout.sizes, layout.axis)
    terms = {rank: _blank(shape, layout) for rank in holders if rank != wire.rank}
    wire.exchange(dict(enumerate(pieces)), terms)
    if len(holders) == 1:
        return split(pieces[wire.rank], [shape[0]])[0] if pieces else terms[holders[0]]
    first, *others = (pieces[rank] if rank == wire.rank else terms[rank] for rank in holders)
    wide = torch.complex64 if layout.dtype.is_complex else torch.float32
    total = first.to(wide if wide.itemsize > layout.dtype.itemsize else layout.dtype, copy=True)
    for term in others:
        total += term.to(total.dtype)
    return total.to(layout.dtype)


class Move(torch.autograd.Function):
    """``gather`` or ``scatter``. ``anchor`` puts the result in the graph where ``x`` needs no gradient."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, anchor: torch.Tensor, move: Any, *route: Any) -> torch.Tensor:
        layout, wire, holders = route
        ctx.back, ctx.route = scatter if move is gather else gather, route
        ctx.shape = x.shape if move is gather or wire.rank in holders else None
        return move(x, layout, wire, holders)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        mine = recorded(grad, ctx.back, *ctx.route)
        return None if ctx.shape is None else mine.view(ctx.shape), None, None, None, None, None


def recorded(
    x: torch.Tensor, move: Any, layout: Placement, wire: Wire, holders: Sequence[int]
) -> torch.Tensor:
    if not (layout.records and torch.is_grad_enabled()):
        return move(x, layout, wire, holders)
    return Move.apply(x, torch.empty(0, requires_grad=True), move, layout, wire, holders)
