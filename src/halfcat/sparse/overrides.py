"""Supplies halfcat's kernels to torch's own operators, for half CPU tensors, until that is undone.

Two operators serve all sparse tensors: torch's ``+``, ``-``, ``add_``, ``to_dense`` and accumulation
of gradients all end in ``add.out``, and its sparse sums start with ``_coalesce``.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from halfcat.backends.torch.backend import HALVES, TORCH
from halfcat.errors import KernelsUnavailable
from halfcat.sparse import embeddings, guard
from halfcat.sparse.entries import entries_of
from halfcat.sparse.halves import add_into, merged
from halfcat.switch import Handle, Switch

Tensor = torch.Tensor


def _add_out(input: Any, other: Any, *, alpha: Any = 1, out: Tensor) -> Tensor | None:
    if not (isinstance(input, Tensor) and isinstance(other, Tensor) and other.is_sparse):
        return None
    halves = other.dtype in HALVES and input.dtype == other.dtype == out.dtype and input.is_cpu and out.is_cpu
    if not halves or isinstance(alpha, complex) or input.shape != other.shape or input.layout != out.layout:
        return None
    if not input.is_sparse:
        return add_into(input, other, alpha, out if out.shape == input.shape else out.resize_(input.shape))
    if input.sparse_dim() != other.sparse_dim():
        return None
    total = merged(input, other, alpha=alpha)
    # Copying into `out` as it is would refuse to change its shape or its number of sparse dims.
    return out.sparse_resize_and_clear_(total.shape, total.sparse_dim(), total.dense_dim()).copy_(total)


def _coalesce(input: Tensor) -> Tensor | None:
    return merged(input) if input.dtype in HALVES else None


# Each gives None for what it leaves to torch.
_KERNELS: dict[tuple[str, str], Callable[..., Tensor | None]] = {
    ("add.out", "SparseCPU"): _add_out,
    ("_coalesce", "SparseCPU"): _coalesce,
    ("embedding_dense_backward", "CPU"): embeddings.embedding_dense_backward,
    ("_embedding_bag_backward", "CPU"): embeddings.embedding_bag_backward,
}


def _dispatch(ours: Callable[..., Any], original: Any, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
    with torch.no_grad():  # autograd has already recorded the operator
        result = ours(*args, **kwargs)
    return original.call_boxed(keys, *args, **kwargs) if result is None else result


def _install(undo: ExitStack) -> None:
    torch.library.Library("aten", "IMPL")._destroy()  # nothing is registered unless it can be taken back
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (name, key), ours in _KERNELS.items():
            original = torch.library.get_kernel(f"aten::{name}", key)
            library.impl(name, partial(_dispatch, ours, original), key, with_keyset=True)
    if not TORCH.in_mode():  # a call that is passed on to torch, and the accessors that the kernels use
        zeros = torch.zeros(2, dtype=torch.int64, device="cpu")
        entries_of(torch.sparse_coo_tensor(zeros[None], zeros, (1,), check_invariants=False).coalesce())
    undo.enter_context(register_optimizer_step_pre_hook(guard.before_step))


def _register(undo: ExitStack) -> None:
    cause = f"sparse.enable() does not work with torch {torch.__version__}, which is left as it was"
    with KernelsUnavailable.instead_of_errors(cause):
        _install(undo)


_switch = Switch(_register)


def enable() -> Handle:
    """Make torch itself add, coalesce and densify sparse half CPU tensors, and sum embedding gradients wide.

    torch's Adagrad and SparseAdam then refuse a float16 table, which they would ruin: use ``hc.optim``.
    It holds for the whole process, until the handle's ``remove()`` or the end of its ``with`` block.

    >>> s = torch.eye(2, dtype=torch.float16).to_sparse()
    >>> with hc.sparse.enable():
    ...     (s + s).values()
    tensor([2., 2.], dtype=torch.float16)
    """
    return _switch.turn_on()
