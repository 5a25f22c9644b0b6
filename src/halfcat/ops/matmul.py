"""Matrix products, whose arguments are ``(input, other, dtype)``.

A matrix of halves times a few vectors is read once by a kernel. Any other product is cut into blocks, which
are widened for the BLAS of NumPy or torch.
"""

import math
from typing import Any

from halfcat.backends.base import Backend
from halfcat.core.shapes import Shape, broadcasts
from halfcat.dispatch import Arguments, attempt
from halfcat.errors import ShapeError
from halfcat.jit.unit import Unit
from halfcat.kernels.math.state import MATVEC, MAX_VECTORS
from halfcat.ops.math import (
    CAST,
    Composite,
    KernelOperation,
    checked_dtype,
    precheck_halves,
    result_array,
    row_major,
    unit,
)
from halfcat.ops.reduction import REDUCTION, product_dtype

#: The most elements in a widened block, on the CPU and elsewhere. Trades the efficiency of BLAS against
#: memory and cache.
CPU_BLOCK, DEVICE_BLOCK = 1 << 20, 1 << 25
#: Where torch has instructions for a dtype, the kernel beats its product only with at most this many
#: vectors, of at least this length, and a matrix of at least this many elements.
TORCH_VECTORS, TORCH_LENGTH, TORCH_ELEMENTS = 16, 64, 1 << 18
#: Blocks are cut at multiples of this, which BLAS takes without a ragged edge.
ALIGNMENT = 64


class _Matvec(KernelOperation):
    """``matrix @ vectors.T`` of ``(matrix, vectors, dtype)``. It is only ever attempted."""

    builtin = REDUCTION

    def kernel_unit(self, variant: int, kind: int) -> Unit:
        return unit("matvec", "matvec", kind)

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return precheck_halves(backend, args[0])

    def waits(self, backend: Backend) -> bool:
        """BLAS adds in another order."""
        return True


_MATVEC = _Matvec(MATVEC)


def product_shape(first: Shape, second: Shape) -> Shape:
    def error(cause: str) -> ShapeError:
        return ShapeError(f"{cause}: the shapes are {tuple(first)} and {tuple(second)}")

    if not first or not second:
        raise error("matmul needs operands of rank 1 or more")
    depth = second[-2] if len(second) > 1 else second[0]
    if first[-1] != depth:
        raise error(f"other has size {depth} where the input's last size {first[-1]} is needed")
    if len(second) <= 2:
        return (*first[:-1], *second[1:])
    rank = max(len(first), len(second))
    pairs = list(zip(*[(*[1] * (rank - len(shape)), *shape)[:-2] for shape in (first, second)], strict=True))
    if not all(broadcasts(size, other) for size, other in pairs):
        raise error("the sizes before the last two do not broadcast")
    return (*[other if size == 1 else size for size, other in pairs], *first[-2:-1], second[-1])


def sum_dtype(backend: Backend, *dtypes: Any) -> Any:
    """What products of these dtypes are summed in: float32, or a wider one among them."""
    wide = backend.checked_dtype(backend.library.float32)
    for dtype in dtypes:
        wide = backend.promote(wide, dtype)
    return wide


def is_few(vectors: int, length: int) -> bool:
    """Whether the kernel beats BLAS on widened blocks. It has a fixed cost for each result."""
    return vectors <= min(MAX_VECTORS, max(length // 4, 4))


def _size(x: Any) -> int:
    return math.prod(x.shape)


def _beats_torch(a: Any, b: Any) -> bool:
    vectors, rows = sorted([math.prod(a.shape[:-1]), math.prod(b.shape[1:])])
    is_large = a.shape[-1] >= TORCH_LENGTH and rows * a.shape[-1] >= TORCH_ELEMENTS
    return b.ndim <= 2 and is_large and vectors <= min(TORCH_VECTORS, rows // TORCH_VECTORS)


def _halves(x: Any, axis: int, size: int) -> tuple[Any, Any]:
    """Cut at the middle of ``size`` on a negative axis. An array that is broadcast there is both halves."""
    if x.ndim < -axis or x.shape[axis] == 1:
        return x, x
    middle, rest = size // 2, [slice(None)] * (-1 - axis)
    middle -= middle % ALIGNMENT if middle > ALIGNMENT else 0
    return x[(..., slice(middle), *rest)], x[(..., slice(middle, None), *rest)]


class _Blocks:
    """Multiplies eager arrays in the dtype ``wide``, at most ``block`` elements of each at a time."""

    def __init__(self, backend: Backend, wide: Any, block: int) -> None:
        self.backend, self.wide, self.block = backend, wide, block

    def widened(self, x: Any) -> Any:
        """It keeps the order of the last two axes in memory, since BLAS takes either."""
        if x.dtype == self.wide:
            return x
        steps = x.strides if self.backend.name == "numpy" else x.stride()
        if abs(steps[-1]) > abs(steps[-2]) and x.shape[-1] > 1:
            return self.widened(x.swapaxes(-1, -2)).swapaxes(-1, -2)
        result = attempt(CAST, self.backend, None, ((x,), 0, self.wide))
        return self.backend.astype(x, self.wide) if result is None else result

    def by_kernel(self, a: Any, b: Any, dtype: Any, out: Any) -> Any:
        """The product, or None unless one operand is a matrix of halves and the other a few vectors."""
        if a.ndim != 2 or b.ndim != 2:
            return None
        backend, swaps = self.backend, a.shape[0] < b.shape[1]
        matrix, vectors, out = (b.T, a, out if out is None else out.T) if swaps else (a, b.T, out)
        if not (is_few(*vectors.shape) and _size(vectors) <= self.block and backend.is_half(matrix.dtype)):
            return None
        vectors = row_major(backend, vectors, self.wide)
        result = attempt(_MATVEC, backend, out, (matrix, vectors, dtype))
        return result.T if swaps and result is not None else result

    def product(self, a: Any, b: Any) -> Any:
        """The wide result, summed pairwise over blocks of the inner axis."""
        depth, total = a.shape[-1], self.by_kernel(a, b, self.wide, None)
        if total is not None:
            return total
        if max(_size(a), _size(b)) <= self.block:
            return self.backend.matmul(self.widened(a), self.widened(b))
        (a_low, a_high), (b_low, b_high) = _halves(a, -1, depth), _halves(b, -2, depth)
        return self.product(a_low, b_low) + self.product(a_high, b_high)

    def fill(self, target: Any, a: Any, b: Any) -> None:
        """``target = a @ b``. It halves the batch, and then the longer side, until the blocks are small."""
        (rows, depth), cols = a.shape[-2:], b.shape[-1]
        if self.by_kernel(a, b, target.dtype, target) is not None:
            return
        if target.ndim > 2 and max(_size(target), _size(a), _size(b)) > self.block:
            if len(target) == 1:
                return self.fill(*[x[0] if x.ndim == target.ndim else x for x in (target, a, b)])
            halves = zip(*[_halves(x, -target.ndim, len(target)) for x in (target, a, b)], strict=True)
        elif rows * cols > self.block or (max(rows, cols) >= depth and max(rows, cols) * depth > self.block):
            if rows >= cols:
                halves = zip(_halves(target, -2, rows), _halves(a, -2, rows), (b, b), strict=True)
            else:
                halves = zip(_halves(target, -1, cols), (a, a), _halves(b, -1, cols), strict=True)
        elif target.dtype == self.wide and max(_size(a), _size(b)) <= self.block:
            self.backend.matmul(self.widened(a), self.widened(b), target)
            return
        else:
            return self.store(target, self.product(a, b))
        for half in halves:
            self.fill(*half)

    def multiply(self, result: Any, a: Any, b: Any) -> None:
        """Into a row-major result, for operands of any rank."""
        if b.ndim == 1:
            result, b = result[..., None], b[:, None]
        if a.ndim == 1:
            result, a = result[..., None, :], a[None]
        if a.ndim > 2 == b.ndim and self.backend.is_row_major(a):
            result, a = result.reshape(-1, b.shape[1]), a.reshape(-1, b.shape[0])
        # A small operand would be widened again for every block of a large one.
        if _size(a) > self.block >= _size(b):
            b = self.widened(b)
        elif _size(b) > self.block >= _size(a):
            a = self.widened(a)
        self.fill(result, a, b)

    def store(self, target: Any, wide: Any) -> None:
        backend = self.backend
        if self.wide == backend.library.float64:
            target[...] = backend.narrow(wide, target.dtype)
        elif attempt(CAST, backend, target, ((wide,), 0, None)) is None:
            target[...] = wide


class Matmul(Composite):
    def normalize(self, backend: Backend, out: Any, args: Arguments) -> Arguments:
        a, b = backend.array(args[0], "input"), backend.array(args[1], "other")
        product_shape(a.shape, b.shape)
        return a, b, None if args[2] is None else checked_dtype(backend, args[2])

    def compute(self, backend: Backend, args: Arguments, out: Any = None) -> Any:
        a, b, dtype = args
        promoted = product_dtype(backend, a, b)
        dtype = promoted if dtype is None else dtype
        if dtype == a.dtype == b.dtype and not backend.is_half(dtype):
            return backend.matmul(a, b)
        on_cpu = getattr(a, "is_cpu", True)
        if (
            dtype == a.dtype == b.dtype
            and backend.multiplies_halves(a)
            and not (on_cpu and _beats_torch(a, b))
        ):
            return backend.matmul(a, b)
        wide, shape = sum_dtype(backend, promoted, dtype), product_shape(a.shape, b.shape)
        eager = backend.is_eager(a) and backend.is_eager(b) and not backend.needs_gradient(args)
        with backend.quietly():
            if not eager or 0 in (*a.shape, *b.shape) or not shape:
                return backend.narrow(backend.matmul(backend.astype(a, wide), backend.astype(b, wide)), dtype)
            result = result_array(backend, out, shape, dtype, [a, b])
            _Blocks(backend, wide, CPU_BLOCK if on_cpu else DEVICE_BLOCK).multiply(result, a, b)
        return result
