"""The indices of the ``k`` best elements on an axis. The arguments are ``(input, axis, k)``, all checked.

They come best first, and of equal values the first comes first.
"""

from typing import Any

from halfcat.backends.base import Backend
from halfcat.core.modes import CAT
from halfcat.core.status import MODE_ACTIVE, OK
from halfcat.core.table import FLOAT32
from halfcat.dispatch import Arguments
from halfcat.jit.unit import Unit
from halfcat.kernels.math.state import OF_FLOAT32, SMALLEST
from halfcat.ops.math import WALK, MathBuiltin, MathOperation, precheck_halves, slices_to_widen, unit


def precheck_floats(backend: Backend, x: Any) -> int:
    """As ``precheck_halves``, but float32 will do too."""
    if type(x) in backend.plain_types and x.dtype == backend.library.float32 and getattr(x, "is_cpu", True):
        return MODE_ACTIVE if backend.defers_loading() else OK
    return precheck_halves(backend, x)


class TopIndices(MathOperation):
    """``name`` is "topk", or the libraries' function that finds the one best element."""

    builtin = MathBuiltin(unit("topk", "topk"), (WALK,))

    def __init__(self, name: str, flags: int) -> None:
        super().__init__(name, ("input", "dim", "k"), flags=flags, derivatives=None)

    def kernel_unit(self, variant: int, kind: int) -> Unit:
        return unit("topk", "search", FLOAT32 if variant == OF_FLOAT32 else kind)

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return precheck_floats(backend, args[0])

    def _in_order(self, backend: Backend, x: Any, k: int) -> Any:
        """On the last axis. The libraries take any of the values that tie for the last place."""
        library, largest, size = backend.library, not self.flags & SMALLEST, x.shape[-1]
        if backend.name == "numpy" and backend.is_half(x.dtype):  # ml_dtypes' sorts misplace NaN
            x = x.astype(library.float32)

        def ordered(index: Any) -> Any:
            index = backend.take_along(index, library.argsort(-index if largest else index), -1)
            order = library.argsort(backend.take_along(x, index, -1), stable=True)
            return backend.take_along(index, library.flip(order, (-1,)) if largest else order, -1)

        best = ordered(backend.top_indices(x, min(k + 1, size), largest))
        if k == size:
            return best
        last, next_best = (backend.take_along(x, best[..., i : i + 1], -1) for i in (k - 1, k))

        def ties_last(values: Any) -> Any:
            return (values == last) | ((values != values) & (last != last))

        if backend.has_values(x) and not ties_last(next_best).any():
            return best[..., :k]
        ties = ties_last(x)
        is_better = ((x > last) | (x != x) if largest else (x < last) | (last != last)) & ~ties
        priority = library.arange(size, 0, -1, device=x.device) * ties
        return ordered(backend.top_indices(library.where(is_better, size + 1, priority), k, True))

    def compute(self, backend: Backend, args: Arguments) -> Any:
        x, axis, k = args
        library = backend.library
        if self.name != "topk":
            return self.function(backend)(x, axis, keepdims=True)
        if k == 0:
            return library.zeros_like(x[(*[slice(None)] * axis, slice(0))], dtype=backend.int64)
        rows = x.swapaxes(axis, -1)
        cut, slices = slices_to_widen(backend, [rows])
        with backend.quietly():
            parts = [self._in_order(backend, rows[at], k) for at in slices if cut < x.ndim - 1]
            best = backend.plain_joins[CAT](parts, cut) if parts else self._in_order(backend, rows, k)
        return backend.row_major(best.swapaxes(axis, -1))
