"""Gradients, and the calls that the backends carry out themselves."""

from functools import partial

import numpy as np
import pytest
import torch
from support import NumPy, Torch, as_numpy, assert_same, run_python

import halfcat as hc
from halfcat.backends import backend_of

from .reference import EVERY_PATTERN, assert_rounded, exact, in_backend, tensor

ROWS, PLACES = [2, 0, 2], [[1, 0, 2, 2], [0, 1, 0, 1]]
#: Each takes a namespace, x of shape (3, 4), y of the same shape, and a function that makes an index.
CALLS = {
    **{
        name: lambda m, x, y, index, name=name: getattr(m, name)(x, y[0])
        for name in ("add", "sub", "mul", "div", "fmod", "remainder", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{
        name: lambda m, x, y, index, name=name: getattr(m, name)(x, (0,), True)
        for name in ("sum", "mean", "amin", "amax")
    },
    "alpha": lambda m, x, y, index: m.sub(x, y, alpha=3),
    "number": lambda m, x, y, index: m.mul(x, 3),
    "number first": lambda m, x, y, index: m.sub(3, x),
    "clamp": lambda m, x, y, index: m.clamp(x, y[0], y[1]),
    "clamp above": lambda m, x, y, index: m.clamp(x, None, 2),
    "sum of all": lambda m, x, y, index: m.sum(x),
    "amax of all": lambda m, x, y, index: m.amax(x),
    "dot": lambda m, x, y, index: m.dot(x[0], y[1]),
    "index_select": lambda m, x, y, index: m.index_select(x, 1, index(ROWS)),
    "index_add": lambda m, x, y, index: m.index_add(x, 0, index(ROWS), y, alpha=2),
    "index_fill": lambda m, x, y, index: m.index_fill(x, 0, index(ROWS), y[0, 0]),
    "gather": lambda m, x, y, index: m.gather(x, 0, index(PLACES)),
    "scatter": lambda m, x, y, index: m.scatter(x, 0, index(PLACES), y[:2]),
    "scatter_add": lambda m, x, y, index: m.scatter_add(x, 0, index(PLACES), y[:2]),
    "put": lambda m, x, y, index: m.put(x, index([0, -1, 5, 6]), y[0]),
    "put, adding": lambda m, x, y, index: m.put(x, index([0, -1, 0, 6]), y[0], True),
    **{
        name: lambda m, x, y, index, name=name: getattr(m, name)(x, 1)
        for name in ("var", "std", "argmax", "argmin")
    },
    "norm": lambda m, x, y, index: m.norm(x, dim=1),
    "normalize": lambda m, x, y, index: (torch.nn.functional if m is torch else m).normalize(x, dim=-1),
    "topk": lambda m, x, y, index: m.topk(x, 2).values,
    "matmul": lambda m, x, y, index: m.matmul(x, y.T),
    "nonzero": lambda m, x, y, index: m.nonzero(x),
}
X = np.array([[3, -5, 7, 0], [3, 6, -1, 7], [1, 2, 5, -3]])
Y = np.array([[2, -4, 1, 8], [4, 2, 4, -2], [1, 8, -2, 4]])


def outcome(name, backend, dtype, namespace=hc.math):
    return CALLS[name](
        namespace, backend.array(X, dtype), backend.array(Y, dtype), lambda i: backend.array(i, "int64")
    )


def test_the_public_names():
    not_in_torch = {"astype", "nearest", "normalize"}
    assert set(hc.math.__all__) == {name for name in CALLS if hasattr(torch, name)} | not_in_torch


@pytest.mark.parametrize("name", CALLS)
def test_other_dtypes_get_the_answer_of_torch(name, backend):
    got, expected = outcome(name, backend, "float32"), outcome(name, Torch, "float32", torch)
    assert as_numpy(got).dtype == as_numpy(expected).dtype
    np.testing.assert_allclose(exact(got), exact(expected), rtol=1e-6)


@pytest.mark.parametrize("name", CALLS)
def test_halves_get_the_same_bits_without_the_kernels(name, backend, half, without_kernels):
    expected = outcome(name, backend, half)
    without_kernels()
    got = outcome(name, backend, half)
    assert type(got) is type(expected)
    assert_same(as_numpy(got), as_numpy(expected))


def test_the_backend_rounds_once_too(backend, half, without_kernels):
    without_kernels()
    x = in_backend(backend, EVERY_PATTERN.view(half))
    with np.errstate(all="ignore"):
        for factor in (1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40):
            assert_rounded(hc.math.mul(x, factor), exact(x) * factor, half)
        large = backend.broadcast(x, (4, len(x)))
        assert_rounded(hc.math.sub(0.1, large), 0.1 - exact(large), half)
        assert_rounded(hc.math.remainder(x, -2), np.remainder(exact(x), -2), half)
        for number in (1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 1e39):
            assert_rounded(hc.math.index_fill(x[:1], 0, [0], number), [number], half)
            assert_rounded(hc.math.scatter(x[:1], 0, [0], number), [number], half)
    assert exact(hc.math.sum(backend.array(np.ones((4096, 2)), half), 0)).tolist() == [4096, 4096]


def test_a_fallback_avoids_float64_only_where_the_bits_allow(backend, half, without_kernels, monkeypatch):
    x, m = in_backend(backend, EVERY_PATTERN.view(half)), hc.math
    y = in_backend(backend, np.random.default_rng(2).permutation(EVERY_PATTERN).view(half))
    cheap = [partial(m.mul, x, 0.1), partial(m.div, x, 1 / 3), partial(m.add, x, y, alpha=-0.25)]
    cheap += [partial(m.clamp, x, -0.1, 1e6), partial(m.clamp, x, 1e-6), partial(m.add, x, 0)]
    others = [partial(f, x, number) for f in (m.mul, m.div) for number in (0.3, 0.7, -0.9, 1e-4, 1e38, 1e-44)]
    others += [partial(m.sub, x, y, alpha=alpha) for alpha in (2, 2.0**-16, 2.0**-24, 2.0**30, 3)]
    others += [partial(m.div, 0.1, x), partial(m.fmod, x, y), partial(m.remainder, x, y)]
    expected = [call() for call in others + cheap]
    without_kernels()
    for call, right in zip(others + cheap, expected, strict=True):
        if call is cheap[0]:
            monkeypatch.setattr(
                backend_of(x), "widen", lambda x: pytest.fail("widened") if hasattr(x, "ndim") else x
            )
        assert_same(call(), right, any_nan=True)


@pytest.mark.parametrize("name", ["sum", "mean", "norm", "var", "std", "normalize"])
def test_a_fallback_in_slices_gives_the_same_bits(name, backend, half, without_kernels, monkeypatch):
    x = backend.array(np.random.default_rng(0).integers(-99, 99, (3, 50, 7)), half)
    dims = [0, 1, (0, 2), (1, 2), None]
    expected = [getattr(hc.math, name)(x, dim) for dim in dims]
    without_kernels()
    for module in ("math", "elementwise"):
        monkeypatch.setattr(f"halfcat.ops.{module}.CPU_SLICE", 100)
    for dim, right in zip(dims, expected, strict=True):
        assert_same(as_numpy(getattr(hc.math, name)(x, dim)), as_numpy(right))


@pytest.mark.parametrize("places", [3, 200])
def test_a_fallback_adds_to_places_in_slices(places, backend, half, without_kernels, monkeypatch):
    rng = np.random.default_rng(1)
    x, terms = (backend.array(rng.integers(-999, 999, shape), half) for shape in ((places, 50), (20, 50)))
    rows, index = (backend.array(rng.integers(0, 3, shape), "int64") for shape in (20, (20, 45)))
    calls = [(hc.math.index_add, rows), (hc.math.scatter_add, index)]
    expected = [function(x, 0, where, terms) for function, where in calls]
    without_kernels()
    monkeypatch.setattr("halfcat.ops.math.CPU_SLICE", 100)
    for (function, where), right in zip(calls, expected, strict=True):
        assert_same(function(x, 0, where, terms), right)
        copy = backend.cat([x])
        assert function(copy, 0, where, terms, out=copy) is copy
        assert_same(copy, right)


def test_empty_inputs(backend, half):
    x, none = backend.array(X, half), backend.array([], "int64")
    assert hc.math.add(x[:0], x[0]).shape == hc.math.index_select(x, 0, none).shape == (0, 4)
    assert_same(hc.math.sum(x[:0], 0), backend.array([0] * 4, half))
    assert_same(hc.math.index_add(x, 0, none, x[:0]), x)
    assert hc.math.nonzero(x[:0]).shape == (0, 2)


def test_inputs_of_rank_0_and_empty_indices(backend):
    """As torch takes them. An empty index may have any shape."""
    scalar, zero, x = backend.array(3), backend.array(0, "int64"), backend.array(X)
    none = backend.array(np.zeros((0, 9, 9)), "int64")
    for name, args in [
        *((name, (scalar, 0, zero)) for name in ("gather", "index_select")),
        *(
            (name, (scalar, -1, zero, scalar))
            for name in ("scatter", "scatter_add", "index_add", "index_fill")
        ),
        *((name, (x, 0, none, x)) for name in ("scatter", "scatter_add")),
        *(("gather", (x, 1, none)), ("index_select", (x, 1, zero)), ("gather", (x[0], 0, zero))),
    ]:
        expected = getattr(torch, name)(*[torch.as_tensor(a) if hasattr(a, "ndim") else a for a in args])
        assert_same(as_numpy(getattr(hc.math, name)(*args)), as_numpy(expected))


def test_mixed_dtypes_are_promoted_by_the_backend(backend):
    x, y = backend.array(X), backend.array(Y, "float32")
    assert_same(hc.math.mul(x, y), x * y)
    assert_same(hc.math.mul(x, y[0, 0]), x * y[0, 0])
    assert_same(hc.math.astype(x, backend.dtype("int32")), backend.cast(x, "int32"))
    assert exact(hc.math.astype(backend.array(3), backend.dtype("float32"))) == 3


def test_subclasses_and_other_devices_stay_what_they_are():
    masked = np.ma.masked_equal(NumPy.array(X), 7)
    assert hc.math.sum(masked, 1).tolist() == [-2, 8, 5]
    assert hc.math.mul(masked, 0.1).mask.sum() == 2
    meta = torch.empty(3, 4, dtype=torch.float16, device="meta")
    result = hc.math.index_add(meta, 0, torch.empty(3, dtype=torch.int64, device="meta"), meta)
    assert (result.is_meta, result.dtype) == (True, torch.float16)
    negated = torch._neg_view(Torch.array(X))
    assert hc.math.add(negated, 1).tolist() == (1 - X).tolist()


def test_transforms_see_the_call():
    def function(x):
        x = hc.math.add(hc.math.normalize(x), hc.math.std(x, -1, keepdim=True))
        x = hc.math.matmul(hc.math.topk(x, 4).values, torch.eye(4, dtype=x.dtype))
        x = hc.math.index_fill(hc.math.clamp(hc.math.sub(3, x), 0), -1, [1], 0.1)
        return hc.math.sum(hc.math.mul(hc.math.index_select(x, -1, torch.tensor(ROWS)), 0.1), -1)

    x = Torch.array(X)
    expected = function(x)
    assert_same(torch.vmap(function)(x), expected)
    assert_same(torch.compile(function, backend="eager", fullgraph=True)(x), expected)
    with torch.autocast("cpu"):
        assert_same(function(x), expected)


BATCHED = {
    "alpha": lambda x, y: hc.math.add(x, y, alpha=0.1),
    "number first": lambda x, y: hc.math.sub(0.1, x),
    "lower rank": lambda x, y: hc.math.mul(x[0, 0], y),
    "clamp": lambda x, y: hc.math.clamp(y, x[0]),
    "comparison": lambda x, y: hc.math.lt(x, y),
    "sum of all": lambda x, y: hc.math.sum(x),
    "std": lambda x, y: hc.math.std(x, -1, keepdim=True, dtype=torch.float32),
}


@pytest.mark.parametrize("name", BATCHED)
@pytest.mark.parametrize("dims", [(0, 0), (2, None), (1, 2)])
def test_vmap_reaches_the_kernels(name, dims, math_kernels):
    x, y = torch.randint(-99, 99, (2, 2, 3, 3, 3), generator=torch.Generator().manual_seed(0)).half()
    function = BATCHED[name]

    def looped(x, y):
        others = [y[0]] * 3 if dims[1] is None else y.unbind(dims[1])
        return torch.stack([*map(function, x.unbind(dims[0]), others)])

    def mapped(x, y):
        return torch.vmap(function, dims)(x, y[0] if dims[1] is None else y).contiguous()

    assert_same(mapped(x[0], y[0]), looped(x[0], y[0]))
    assert_same(torch.vmap(mapped, (0, None))(x, y[0]), torch.stack([looped(each, y[0]) for each in x]))


def test_vmap_over_samples_of_rank_0():
    x, y = Torch.array(X), Torch.array(Y, "float32")
    assert_same(torch.vmap(hc.math.mul)(x, y[:, 0]), x * y[:, :1].half())
    assert_same(torch.vmap(hc.math.sum)(x[0]), x[0])


def test_gradients_flow_through_vmap():
    def loss(m, x, w):
        return m.sum(m.mul(m.sub(x, w, alpha=3), w))

    x, w = Torch.array(X), Torch.array(Y[0])
    results = []
    for m in (hc.math, torch):
        mapped, leaf = torch.vmap(partial(loss, m), (0, None)), x.clone().requires_grad_()
        per_sample = torch.vmap(torch.func.grad(partial(loss, m), 1), (0, None))(x, w)
        of_total = torch.func.grad(lambda w, mapped=mapped: mapped(x, w).sum())(w)
        results.append((per_sample, of_total, *torch.autograd.grad(mapped(leaf, w).sum(), leaf)))
    for got, expected in zip(*results, strict=True):
        assert_same(got.contiguous(), expected.contiguous())


def test_numbers_may_be_symbols_under_dynamic_shapes():
    def function(x, dim, factor):
        return hc.math.std(hc.math.mul(x, factor)), hc.math.var(x, dim), hc.math.div(x, x.shape[0])

    x = Torch.array(X)
    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=True)
    for got, expected in zip(compiled(x, 1, 3), function(x, 1, 3), strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize("name", CALLS)
def test_gradients_match_torch_and_leave_the_values_alone(name, half, math_kernels):
    results = []
    for namespace, dtype in ((hc.math, half), (torch, "float64")):
        x, y = (tensor(values, dtype).requires_grad_() for values in (X, Y))
        result = CALLS[name](namespace, x, y, torch.tensor)
        if result.requires_grad:
            result.backward(torch.arange(1, result.numel() + 1).reshape(result.shape).to(result.dtype))
        results.append((result, x.grad, y.grad))
    assert_same(results[0][0].detach(), outcome(name, Torch, half))
    for got, expected in zip(*results, strict=True):
        assert (got is None) == (expected is None)
        if got is not None:
            np.testing.assert_allclose(exact(got), exact(expected), rtol=2**-7)


def test_gradients_are_summed_wide(half, math_kernels):
    row = tensor([[1, 1]], half).requires_grad_()
    hc.math.index_select(row, 0, [0] * 4096).backward(tensor(np.ones((4096, 2)), half))
    assert row.grad.tolist() == [[4096, 4096]]


def test_second_derivatives_and_updates_in_place(math_kernels):
    x = Torch.array([3, 5]).requires_grad_()
    y = x.clone()
    assert hc.math.mul(y, x, out=y) is y
    (slope,) = torch.autograd.grad(hc.math.dot(y, x), x, create_graph=True)
    assert slope.tolist() == [27, 75]
    assert torch.autograd.grad(hc.math.sum(slope), x)[0].tolist() == [18, 30]
    with pytest.raises(RuntimeError, match="leaf"):
        hc.math.add(x, 1, out=x)


def test_numpy_alone_imports_neither_torch_nor_a_cached_compiler():
    code = """
        import sys, numpy as np, halfcat as hc
        assert hc.math.sum(np.ones(4096, np.float16)) == 4096
        print("torch" in sys.modules, "numba" in sys.modules)
    """
    hc.math.sum(np.ones(2, np.float16))
    assert run_python(code).split() == ["False", "False"]


def test_clamp_has_a_gradient_with_a_bound_beyond_the_type():
    x = torch.tensor([1, 3], dtype=torch.float16, requires_grad=True)
    hc.math.clamp(x, -1e9, 2).sum().backward()
    assert x.grad.tolist() == [1, 0]
