"""``explain``: the route of a join, in words, from a dry run of the code that would take it."""

from array import array
from collections.abc import Iterable
from typing import Any

from halfcat.backends import inputs_of
from halfcat.core.modes import CAT, DETACHED, DRY, STACK
from halfcat.core.shapes import joined_shape
from halfcat.core.status import KERNEL, OVERLAP, REASONS, REQUIRES_GRAD, UNAVAILABLE
from halfcat.dispatch import failures, run
from halfcat.joins import UNSET, either_name, flattened, numpy_flattens
from halfcat.kernels.cpu import state
from halfcat.ops.copy import Join, is_worth_recording
from halfcat.runtime import control

_KERNELS = {
    state.RUNS: "copy runs of bytes",
    state.LINE: "gather broadcast, reversed or stepped rows into vectors",
    state.CONVERT: "cast while copying",
    state.TRANSPOSE: "transpose tiles in registers",
    state.SHUFFLE: "shuffle short rows together in registers",
    state.INTERLEAVE: "interleave the inputs in registers",
}


def explain(
    arrays: Iterable[Any],
    dim: Any = 0,
    *,
    dtype: Any = None,
    out: Any = None,
    stack: bool = False,
    axis: int | None = UNSET,
) -> str:
    """Say which path ``cat`` (or ``stack``) would take with these arguments, and why. Nothing is copied.

    >>> print(hc.explain([np.array(["a"] * 9000), np.array(["b"])]))
    NumPy joins 2 inputs into shape (9001,), because the kernels do not move this dtype.
    """
    if axis is not UNSET:
        dim = either_name(dim, axis)
    inputs, backend = inputs_of(arrays)
    if dim is None:
        if out is None and numpy_flattens(inputs):
            return f"NumPy flattens and joins {len(inputs)} inputs, because one is strided or a number."
        inputs, dim = flattened(inputs), 0
    task = f"{len(inputs)} inputs into shape {joined_shape(backend.shapes(inputs), dim, stack=stack)}"
    mode, args, notes = DRY | (STACK if stack else CAT), (inputs, int(dim), dtype), []
    if out is not None:
        Join(mode).check_out(backend, out, args)
    plan, status = run(Join(mode), backend, out, args)
    if status == OVERLAP:
        notes.append("The result goes through a temporary, because out shares memory with an input.")
        plan, status = run(Join(mode), backend, None, (*args[:2], out.dtype))
    if status == REQUIRES_GRAD and out is None and is_worth_recording(inputs, len(inputs)):
        notes.append("Gradients are recorded.")
        plan, status = run(Join(mode | DETACHED), backend, None, args)
    if plan is None:
        cause = f": {'; '.join(failures) or 'they need Linux or macOS'}" if status == UNAVAILABLE else ""
        return f"{backend.title} joins {task}, because {REASONS[status]}{cause}."
    if isinstance(plan, str):
        return "\n".join([f"halfcat's Triton kernels join {task} on {inputs[0].device}: {plan}.", *notes])

    families, nbytes, tiles, wanted, pooled = array("q", plan)
    kernels = "; ".join(text for key, text in _KERNELS.items() if families >> key // KERNEL & 1)
    memory = "on huge pages, recycled where possible" if pooled else f"allocated by {backend.title}"
    lines = [
        f"halfcat's kernels join {task}: they {kernels}.",
        f"Bytes: {nbytes:,}. Tiles: {tiles:,}. Threads: {min(wanted, tiles, control.thread_limit())}.",
        f"The result is {memory}." if out is None else "The result is written into out.",
    ]
    return "\n".join(lines + notes)
