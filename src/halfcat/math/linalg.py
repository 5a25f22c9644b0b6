"""Products and ``normalize``."""

from typing import Any

from halfcat.backends import backend_for
from halfcat.backends.base import Backend
from halfcat.core.shapes import Shape
from halfcat.dispatch import Arguments
from halfcat.joins import UNSET, either_name
from halfcat.math.elementwise import mul, scale
from halfcat.math.reductions import Dims, inverse_norm
from halfcat.math.shards import evaluate, joined, row_by_row
from halfcat.ops.math import Composite, checked_dtype, written
from halfcat.ops.matmul import Matmul, product_shape, sum_dtype
from halfcat.ops.reduction import Dot, axes_or_all, product_dtype, reduced_axes, summed_to
from halfcat.sources import Shards

_DOT = Dot(
    derivatives={"input": lambda grad, other: mul(other, grad), "other": lambda grad, input: mul(input, grad)}
)


def dot(input: Any, other: Any, *, dtype: Any = None, out: Any = None) -> Any:
    """The sum of the products of two vectors, accumulated wide and rounded once."""
    return evaluate(_DOT, out, (input, other, dtype))


def _summed_product(a: Any, b: Any, shape: Shape) -> Any:
    """``a @ b``, summed to ``shape``. For one matrix, the batch joins the inner axis."""
    if len(shape) == 2 and a.ndim == b.ndim > 2:
        a, b = a.transpose(-1, -2).flatten(0, -2).transpose(0, 1), b.flatten(0, -2)
    is_summed = product_shape(a.shape, b.shape) != shape
    return summed_to(matmul(a, b, dtype=backend_for(a).library.float32 if is_summed else None), shape)


def _input_derivative(grad: Any, other: Any, shape: Shape) -> Any:
    if other.ndim == 1:
        return mul(grad.unsqueeze(-1), other)
    if len(shape) == 1:
        return _summed_product(grad.unsqueeze(-2), other.transpose(-1, -2), (1, *shape)).reshape(shape)
    return _summed_product(grad, other.transpose(-1, -2), shape)


def _other_derivative(grad: Any, input: Any, shape: Shape) -> Any:
    if input.ndim == 1:
        return mul(input.unsqueeze(-1), grad.unsqueeze(-2))
    if len(shape) == 1:
        return _summed_product(input.transpose(-1, -2), grad.unsqueeze(-1), (*shape, 1)).reshape(shape)
    return _summed_product(input.transpose(-1, -2), grad, shape)


_MATMUL = Matmul(
    "matmul",
    ("input", "other", "dtype"),
    derivatives={"input": _input_derivative, "other": _other_derivative},
)


def _times_shards(backend: Backend, a: Any, shards: Shards, dtype: Any, out: Any) -> Any:
    """The shards cut the inner axis, so their wide products are added."""
    a = backend.array(joined(a), "input")
    product_shape(a.shape, shards.shape)
    promoted = product_dtype(backend, a, shards)
    dtype = promoted if dtype is None else checked_dtype(backend, dtype)
    wide = sum_dtype(backend, promoted, dtype)
    parts = zip(shards.arrays, shards.offsets.tolist(), strict=False)
    with backend.quietly():
        total = sum(matmul(a[..., start : start + len(shard)], shard, dtype=wide) for shard, start in parts)
        return written(backend, out, backend.narrow(total, dtype))


def matmul(input: Any, other: Any, *, dtype: Any = None, out: Any = None) -> Any:
    """``input @ other``, summed in float32 and rounded once. Operands are widened a block at a time.

    >>> x = np.full((2, 1000), 10, np.float16)
    >>> hc.math.matmul(x, x[0], dtype=np.float32)
    array([100000., 100000.], dtype=float32)
    """
    if type(input) is Shards:
        other = backend_for(input.arrays[0]).array(joined(other), "other")
        product_shape(input.shape, other.shape)
        if input.ndim > 1 and other.ndim <= 2:
            return row_by_row(lambda x, part: matmul(x, other, dtype=dtype, out=part), input, out, other)
    if type(other) is Shards:
        backend = backend_for(other.arrays[0])
        if other.ndim <= 2 and (backend.is_half(other.dtype) or other.dtype == backend.library.float32):
            return _times_shards(backend, input, other, dtype, out)
        other = joined(other)
    is_dot = getattr(input, "ndim", 0) == getattr(other, "ndim", 0) == 1
    return evaluate(_DOT if is_dot else _MATMUL, out, (input, other, dtype))


class _Normalize(Composite):
    def normalize(self, backend: Backend, out: Any, args: Arguments) -> Arguments:
        x = backend.array(args[0], "input")
        return x, reduced_axes(backend, args[1], x.ndim)

    def compute(self, backend: Backend, args: Arguments, out: Any = None) -> Any:
        return scale(args[0], inverse_norm(*args), out)


def _normalize_derivative(grad: Any, input: Any, dim: Shape | None) -> Any:
    """The part of ``grad`` that is orthogonal to the input, over the norm."""
    inverse = inverse_norm(input, dim).float()
    unit = mul(input, inverse)
    return (grad - unit * (grad * unit).sum(axes_or_all(dim, input.shape), keepdim=True)) * inverse


_NORMALIZE = _Normalize("normalize", ("input", "dim"), derivatives={"input": _normalize_derivative})


def normalize(input: Any, dim: Dims = -1, *, out: Any = None, axis: Dims = UNSET) -> Any:
    """``input`` over its Euclidean norm along ``dim``, rounded once. A vector of zeros stays as it is.

    >>> hc.math.normalize(np.array([[300, 400], [0, 0]], np.float16))
    array([[0.6, 0.8],
           [0. , 0. ]], dtype=float16)
    """
    dim = dim if axis is UNSET else either_name(dim, axis, -1)
    if type(input) is Shards:
        axes = reduced_axes(backend_for(input.arrays[0]), dim, input.ndim)
        if 0 not in axes_or_all(axes, input.shape):
            return row_by_row(lambda shard, part: evaluate(_NORMALIZE, part, (shard, axes)), input, out)
    return evaluate(_NORMALIZE, out, (input, dim))
