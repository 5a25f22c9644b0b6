"""Carries out updates: on the kernels, or with torch's operations on any device, with the same bits."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from halfcat.backends.torch.backend import HALVES, TORCH
from halfcat.core.table import BFLOAT16, FLOAT16, FLOAT32
from halfcat.dispatch import call
from halfcat.kernels.optim import rules
from halfcat.kernels.optim.rules import LANES, Arithmetic, Variant
from halfcat.kernels.optim.state import NO_KERNEL, Update
from halfcat.ops.indexing import check_range
from halfcat.ops.math import CPU_SLICE, DEVICE_SLICE
from halfcat.ops.optim import STEP, kernel_info
from halfcat.sparse.entries import wide_sums

Tensor = torch.Tensor
_KINDS = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, torch.float32: FLOAT32}
_ON_TENSORS = Arithmetic(
    sqrt=lambda x: TORCH.widen(x).sqrt().to(x.dtype),  # torch's float32 root need not be correctly rounded
    as_bits=lambda x: x.view(torch.int32),
    as_floats=lambda x: x.view(torch.float32),
)


def state_dtype(weight: Tensor) -> torch.dtype:
    return torch.float64 if weight.dtype == torch.float64 else torch.float32


@cache
def select_kernel(
    rule: str, dtype: torch.dtype, grad_dtype: torch.dtype, decays: bool, rowwise: bool, stochastic: bool
) -> tuple[int, Variant]:
    """The first two fields of an ``Update``."""
    kinds = _KINDS.get(dtype, NO_KERNEL), _KINDS.get(grad_dtype, NO_KERNEL)
    variant = Variant(rule, *kinds, decays, rowwise, stochastic and dtype in HALVES)
    return kernel_info(variant), variant


def _outer_shape(update: Update) -> torch.Size:
    """The dims of the weight that a sparse gradient's rows are counted over."""
    return update.weight.shape[: update.weight.ndim - update.values.ndim + 1]


def _update_slices(update: Update, index: Any, rows: Tensor, total: Tensor) -> None:
    """Update the part ``index`` of the weight, which is its ``rows``, whose gradient is ``total``."""
    variant, c = update.variant, update.coefficients
    whole = [x if x is None or x.ndim else x[None] for x in (update.weight, update.first, update.second)]
    weight, *moments = (x if x is None else x[index].reshape(len(rows), -1).to(total.dtype) for x in whole)
    grad = rules.gradient(variant, c, total.reshape(len(rows), -1), weight)
    cols, square = grad.shape[1], None if update.second is None else grad * grad
    if square is not None and variant.rowwise:
        sums, *others = torch.nn.functional.pad(square, (0, -cols % LANES)).split(LANES, 1)
        square = rules.mean_square(sum(others, sums), square.new_full((), cols))
    weight, first, second = rules.updated(_ON_TENSORS, variant, c, weight, grad, square, *moments)
    if variant.stochastic:
        positions = (rows * cols).int()[:, None] + torch.arange(cols, dtype=torch.int32, device=rows.device)
        weight = rules.round_stochastically(_ON_TENSORS, weight, variant.kind, positions, update.key)
    shapes = total.shape, total.shape, rows.shape if variant.rowwise else total.shape
    for target, new, shape in zip(whole, (weight, first, second), shapes, strict=True):
        if target is not None:
            target[index] = new.to(target.dtype).reshape(shape)


@torch.no_grad()
def _in_torch(update: Update) -> Tensor | None:
    """The work is done in slices, whose temporary results stay small."""
    weight, values, dtype = update.weight, torch.atleast_1d(update.values), state_dtype(update.weight)
    if update.rows is None:
        rows, totals = torch.arange(len(values), device=weight.device), values
    else:
        given = update.rows.view(-1)
        listed = given if update.moving is None else torch.cat([given, update.moving])
        rows, places = listed.unique(return_inverse=True)
        totals = wide_sums(len(rows), places[: len(given)], values.to(dtype))
    step = max((CPU_SLICE if weight.is_cpu else DEVICE_SLICE) // max(math.prod(values.shape[1:]), 1), 1)
    for start in range(0, len(rows) if weight.numel() else 0, step):
        part = slice(start, start + step)
        index: Any = part
        if update.rows is not None:
            outer = _outer_shape(update)
            index = torch.unravel_index(rows[part], outer) if len(outer) > 1 else rows[part]
        _update_slices(update, index, rows[part], totals[part].to(dtype))
    return None if update.moving is None else rows


def carry_out(updates: tuple[Update, ...]) -> Sequence[Tensor | None]:
    """Write every update, or raise and write none. Returns all the rows of each that has ``moving`` ones."""
    if has_torch_function((None,)):  # a mode, such as a default device, sees the step as one call
        return handle_torch_function(carry_out, (), updates)
    if (results := call(STEP, TORCH, None, updates)) is None:
        for update in updates:
            if update.rows is not None:
                check_range(update.rows, math.prod(_outer_shape(update)), "a table")
        results = []
        for update in updates:  # the kernels may take some of them
            done = call(STEP, TORCH, None, (update,)) if len(updates) > 1 else None
            results.append(done[0] if done else _in_torch(update))
    written = [x for update in updates for x in (update.weight, update.first, update.second) if x is not None]
    torch.autograd.graph.increment_version(written)
    return results
