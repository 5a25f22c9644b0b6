"""``hc.math`` against each backend's own half arithmetic, and against NumKong where it is installed."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import BACKENDS, dtype_in, in_backend, same_bits, torch
from halfcat.bench.measure import WORST_CASE, Call, Case, Contest, Settings, Target

TARGETS = (
    Target("NumPy inputs against NumPy", 20, lambda row: row.backend == "numpy"),
    Target("NumPy inputs against NumKong", 2, lambda row: row.backend == "numkong"),
    Target("torch inputs against torch", 2, lambda row: row.backend == "torch"),
    WORST_CASE,
)
SIZES, QUICK_SIZES = (2**12, 2**16, 2**20, 2**23, 2**26), (2**12, 2**20)
FLOAT16_MAX = 65504
#: Elements whose values are drawn afresh. Larger inputs repeat them.
_DRAWN = 1_000_003

# A case is a function of hc.math and its arguments, where a string names one of `_operands`.
_WORK: dict[str, tuple[Any, ...]] = {
    "add": ("add", "x", "y"),
    "mul by 0.1": ("mul", "x", 0.1),
    "sub a row": ("sub", "x", "row"),
    "div": ("div", "x", "y"),
    "remainder": ("remainder", "x", "y"),
    "clamp": ("clamp", "x", -0.1, 0.1),
    "mul by float32": ("mul", "x", "single"),
    "lt": ("lt", "x", "y"),
    "mul, one transposed": ("mul", "x", "transposed"),
    "to float32": ("astype", "x", "float32"),
    "from float32": ("astype", "single", "half"),
    "sum": ("sum", "x"),
    "sum of columns": ("sum", "x", 0),
    "mean of rows": ("mean", "x", 1),
    "amax": ("amax", "x"),
    "norm of rows": ("norm", "x", 1),
    "normalize": ("normalize", "x", 1),
    "var of columns": ("var", "x", 0),
    "argmax of rows": ("argmax", "x", 1),
    "topk of rows": ("topk", "x", 5),
    "times a vector": ("matmul", "x", "row"),
    "dot": ("dot", "flat x", "flat y"),
    "index_select": ("index_select", "x", 0, "rows"),
    "index_add": ("index_add", "x", 0, "rows", "y"),
    "index_fill": ("index_fill", "x", 0, "rows", 2.0),
    "gather": ("gather", "x", 1, "places"),
    "scatter": ("scatter", "x", 1, "places", "y"),
    "scatter_add": ("scatter_add", "x", 1, "places", "y"),
    "nonzero": ("nonzero", "positive"),
}
_IN_BFLOAT16 = ("add", "mul by 0.1", "sum", "dot", "index_add")

NUMPY_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "clamp": "clip", "nonzero": "argwhere"},
    **{
        "eq": "equal",
        "ne": "not_equal",
        "lt": "less",
        "le": "less_equal",
        "gt": "greater",
        "ge": "greater_equal",
    },
}


def _operands(rng: np.random.Generator, rows: int, cols: int, dtype: str) -> dict[str, Any]:
    def drawn(values: np.ndarray, name: str = dtype) -> np.ndarray:
        return np.resize(values.astype(dtype_in("numpy", name)), (rows, cols))

    count = min(rows * cols, _DRAWN)
    normal = rng.normal(size=count) / 8  # so that the largest sum fits float16
    x, y = drawn(normal), drawn(rng.uniform(0.5, 2, count) * rng.choice([-1, 1], count) / 16)
    return {
        **{"x": x, "y": y, "flat x": x.ravel(), "flat y": y.ravel(), "row": y[0]},
        **{"transposed": y.reshape(cols, rows).T, "single": drawn(normal, "float32")},
        **{"positive": drawn(normal.clip(0)), "rows": rng.integers(0, rows, rows)},
        "places": drawn(rng.integers(0, cols, count), "int64"),
    }


def _updated(update: Any, x: np.ndarray, *args: Any) -> np.ndarray:
    result = x.copy()
    update(result, *args)
    return result


def _numpy_indexing(name: str, x: Any, dim: int, index: Any, *source: Any) -> Call:
    if name in ("index_select", "gather"):
        return partial(np.take if name == "index_select" else np.take_along_axis, x, index, dim)
    if name == "scatter":
        return partial(_updated, np.put_along_axis, x, index, *source, dim)
    others = np.indices(index.shape, sparse=True) if name == "scatter_add" else [slice(None)] * (dim + 1)
    places = (*others[:dim], index, *others[dim + 1 :])
    return partial(
        _updated, np.ndarray.__setitem__ if name == "index_fill" else np.add.at, x, places, *source
    )


def _numpy_topk(x: np.ndarray, k: int, dim: int = -1) -> np.ndarray:
    best = np.argpartition(-x, k - 1, dim).take(range(k), dim)
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(x, best, dim), dim), dim)
    return np.take_along_axis(x, best, dim)


def _scores(library: Any, x: Any, queries: Any) -> Any:
    """Cosine similarities in float32, which is much faster than either library's product of halves."""
    x, queries = (library.asarray(each, dtype=library.float32) for each in (x, queries))
    norms = [library.sqrt(library.einsum("ij,ij->i", each, each)) for each in (x, queries)]
    return queries / norms[1][:, None] @ x.T / norms[0]


# What each library does for a function that it has by another name, with other arguments, or not at all.
_NUMPY_WAYS: dict[str, Call] = {
    "norm": lambda x, dim: np.linalg.vector_norm(x, axis=dim),
    "normalize": lambda x, dim: x / np.linalg.vector_norm(x, axis=dim, keepdims=True),
    "var": partial(np.var, ddof=1),
    "std": partial(np.std, ddof=1),
    "topk": _numpy_topk,
    "nearest": lambda x, queries, k: _numpy_topk(_scores(np, x, queries), k),
}
_TORCH_WAYS: dict[str, Call] = {
    "astype": lambda x, dtype: x.to(dtype),
    "norm": lambda x, dim: torch.linalg.vector_norm(x, dim=dim),
    "normalize": lambda x, dim: torch.nn.functional.normalize(x, dim=dim),
    "topk": lambda x, *rest: x.topk(*rest).values,
    "nearest": lambda x, queries, k: _scores(torch, x, queries).topk(k).values,
}
#: The library's half sums stall or overflow in these, so its float64 result is the judge.
_SUMS = ("sum", "mean", "dot", "index_add", "scatter_add", "norm", "normalize", "var", "std")


def _numpy_call(name: str, x: Any, *rest: Any, alpha: float = 1) -> Call:
    if name in _NUMPY_WAYS:
        return partial(np.errstate(all="ignore")(_NUMPY_WAYS[name]), x, *rest)
    if name.startswith(("index", "gather", "scatter")):
        return _numpy_indexing(name, x, *rest)
    if name == "nonzero":
        return x.nonzero
    if name == "put":
        update = (lambda result, *args: np.add.at(result.reshape(-1), *args)) if rest[2] else np.put
        return partial(_updated, update, x, *rest[:2])
    if name in ("astype", "sum", "mean", "amin", "amax"):  # the methods cost less than the functions
        return partial(getattr(x, name[1:] if name in ("amin", "amax") else name), *rest)
    function = getattr(np, NUMPY_NAMES.get(name, name))
    return partial(function, x, *rest) if alpha == 1 else lambda: function(x, rest[0] * alpha)


def _numkong_call(name: str, x: Any, *rest: Any) -> Call | None:
    names = {"add": "add", "mul": "multiply", "astype": "astype", "sum": "sum", "amax": "max", "dot": "dot"}
    is_mixed = any(getattr(y, "dtype", x.dtype) != x.dtype for y in rest)
    if name not in names or is_mixed or x.dtype.name == "bfloat16" or not find_spec("numkong"):
        return None
    function = getattr(import_module("numkong"), names[name])
    return partial(function, x, *(value.name if isinstance(value, np.dtype) else value for value in rest))


def _as_array(value: Any) -> np.ndarray:
    if torch and isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def close(ours: Any, theirs: Any) -> bool:
    """Equal but for the last digits, which a peer that rounds more than once gets wrong."""
    theirs = np.transpose(theirs) if isinstance(theirs, tuple) else theirs  # from NumPy's nonzero
    if type(ours) is type(theirs) and ours.dtype == theirs.dtype and "float" not in str(ours.dtype):
        return same_bits(ours[...], theirs[...])
    a, b = (_as_array(value).astype(np.float32).clip(-FLOAT16_MAX, FLOAT16_MAX) for value in (ours, theirs))
    return a.shape == b.shape and bool(np.abs(a - b).max(initial=0) <= 0.03 * np.abs(b).max(initial=0) + 1e-3)


def _widened(value: Any) -> Any:
    if "float" not in str(getattr(value, "dtype", "")):
        return value
    return value.astype(np.float64) if isinstance(value, np.ndarray) else value.double()


def _backend_call(backend: str, name: str, *args: Any, **keywords: Any) -> Call:
    if backend == "numpy":
        return _numpy_call(name, *args, **keywords)
    return partial(_TORCH_WAYS.get(name) or getattr(torch, name), *args, **keywords)


def contest(backend: str, name: str, *args: Any, **keywords: Any) -> Contest:
    """A function of ``hc.math`` against the library's."""
    ours, agree = partial(getattr(hc.math, name), *args, **keywords), close
    if name in ("topk", "nearest"):  # by its values, since the libraries take any of the elements that tie
        agree = partial(lambda same, ours, theirs: same(ours.values, theirs), close)
    if name in _SUMS:
        wide = _as_array(_backend_call(backend, name, *map(_widened, args))())
        agree = partial(lambda wide, ours, theirs: close(ours, wide), wide)
    return Contest(backend, ours, {backend: _backend_call(backend, name, *args, **keywords)}, agree)


def _contests(name: str, spec: list[Any], operands: dict[str, Any], dtype: str) -> Iterator[Contest]:
    for backend in BACKENDS:
        named = {"float32": dtype_in(backend, "float32"), "half": dtype_in(backend, dtype)}
        args = [
            in_backend(backend, operands[key]) if key in operands else named.get(key, key) for key in spec
        ]
        yield (usual := contest(backend, name, *args))
        if backend == "numpy" and (kong := _numkong_call(name, *args)):
            yield Contest("numkong", usual.ours, {"numkong": kong}, usual.agree)


def cases(settings: Settings) -> Iterator[Case]:
    """Matrices of 64 to 4,096 columns; with a seed, of any shape and of sizes in between."""
    rng = np.random.default_rng(settings.seed or 0)
    for size in QUICK_SIZES if settings.quick else SIZES:
        cols = max(2 ** (size.bit_length() // 2 - 1), 64)
        if settings.seed is not None:
            size = max(int(size / rng.uniform(1, 4)), SIZES[0])
            cols = int(2 ** rng.uniform(3, np.log2(size) / 2 + 2))
        for dtype, labels in (("float16", _WORK), ("bfloat16", _IN_BFLOAT16)):
            operands = _operands(rng, size // cols, cols, dtype)
            for label in labels:
                name, *spec = _WORK[label]
                contests = list(_contests(name, spec, operands, dtype))
                yield Case(f"{size // cols} x {cols} {dtype}", label, operands["x"].nbytes, contests)
