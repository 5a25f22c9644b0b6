"""The operations on the indices and values of sparse tensors. Their callers hold the fallbacks."""

from halfcat.backends.base import Backend
from halfcat.core.status import MODE_ACTIVE, OK, UNSUPPORTED
from halfcat.dispatch import Arguments
from halfcat.jit.unit import Unit
from halfcat.kernels.math import state
from halfcat.ops.math import SEGMENTS, SORT, KernelOperation, MathBuiltin, precheck_halves, unit


class _Coordinates(KernelOperation):
    """``kernels.math.coordinates`` has the arguments, the second of which is an int64 tensor."""

    builtin = MathBuiltin(unit("coordinates", "coordinates"), (SORT, unit("coordinates", "scan_task")))

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return UNSUPPORTED if not args[1].is_cpu else MODE_ACTIVE if backend.defers_loading() else OK


class _Merge(KernelOperation):
    """The arguments are ``(shape, alpha, indices, values[, indices, values])``."""

    builtin = MathBuiltin(unit("merge", "merge"), (SORT, SEGMENTS))

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return precheck_halves(backend, args[3])

    def kernel_unit(self, variant: int, kind: int) -> Unit:
        is_column = variant == state.SORTED_COLUMN
        if self.flags & state.PRODUCT:
            return unit("segments", "segment", "product", is_column, kind)
        return (
            unit("segments", "column", kind) if is_column else unit("segments", "segment", "sum", False, kind)
        )


CHECK, COPY, LOCATE, GROUP = map(_Coordinates, (state.CHECK, state.COPY, state.LOCATE, state.GROUP))
MATCH, SEARCH = _Coordinates(state.MATCH), _Coordinates(state.SEARCH)
MERGE, INTERSECT = _Merge(0), _Merge(state.PRODUCT)
