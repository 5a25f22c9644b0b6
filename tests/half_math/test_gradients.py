"""What backward saves, and gradients under transforms and on the paths without kernels."""

import numpy as np
import pytest
import torch
from support import assert_same
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import halfcat as hc

from .reference import exact, tensor
from .test_backends import CALLS, X, Y

DIFFERENTIABLE = [
    name for name in CALLS if name not in ("eq", "ne", "lt", "le", "gt", "ge", "nonzero", "argmax", "argmin")
]


@pytest.mark.parametrize("name", ["mul", "div", "fmod", "remainder", "dot", "matmul"])
def test_an_input_that_backward_does_not_need_may_change(name):
    x, other = tensor([1, 2], "float16").requires_grad_(), tensor([4, 4], "float16")
    hidden = x * 1
    hidden += getattr(hc.math, name)(hidden, other)
    hidden.sum().backward()
    assert x.grad[0] == {"mul": 5, "div": 1.25, "dot": 9, "matmul": 9}.get(name, 2)


def test_a_fallback_saves_no_wide_copy_and_sums_wide(without_kernels):
    without_kernels()
    x, saved = tensor([[1, 2]], "float16").requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        result = hc.math.mul(hc.math.index_select(x, 0, [0] * 4096), 0.5)
        hc.math.norm(x)
    result.backward(torch.ones_like(result))
    assert saved == [torch.int64, torch.float16]
    assert x.grad.tolist() == [[2048, 2048]]


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_batched_gradients_and_transforms(name, monkeypatch):
    """Tiny slices make these inputs count as large ones."""
    monkeypatch.setattr("halfcat.ops.math.CPU_SLICE", 2)
    monkeypatch.setattr("halfcat.ops.elementwise.CPU_SLICE", 2)

    def function(x, y):
        return CALLS[name](hc.math, x, y, torch.tensor)

    inputs = tensor(X, "float16"), tensor(Y, "float16")
    expected = torch.autograd.functional.jacobian(function, inputs)
    vectorized = torch.autograd.functional.jacobian(function, inputs, vectorize=True)
    reverse = torch.func.jacrev(function, (0, 1))(*inputs)
    per_sample = [
        each[0] for each in torch.vmap(torch.func.jacrev(function, (0, 1)))(*[x[None] for x in inputs])
    ]
    for got in (vectorized, reverse, per_sample):
        for mine, right in zip(got, expected, strict=True):
            np.testing.assert_array_equal(exact(mine), exact(right))
    for mine, right in zip(torch.func.jacfwd(function, (0, 1))(*inputs), expected, strict=True):
        np.testing.assert_allclose(exact(mine), exact(right), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["norm", "normalize", "std", "matmul"])
def test_second_derivatives(name):
    results = []
    for namespace, dtype in ((hc.math, "float16"), (torch, "float64")):
        x, y = tensor(X, dtype).requires_grad_(), tensor(Y, dtype)
        result = CALLS[name](namespace, x, x + y, torch.tensor)
        (slope,) = torch.autograd.grad((result * result[:1]).sum(), x, create_graph=True)
        results.append(exact(torch.autograd.grad(slope, x, y)[0]))
    np.testing.assert_allclose(*results, atol=0.01 * abs(results[1]).max())


def test_a_mixed_derivative_by_nested_transforms():
    x, y = tensor(X, "float16"), tensor(Y, "float16")
    slope = torch.func.grad(lambda x, y: hc.math.sum(hc.math.mul(hc.math.mul(x, y), x)))
    assert torch.func.grad(lambda y: slope(x, y).sum())(y).tolist() == (2 * X).tolist()


def test_zero_vectors_have_gradients_of_zero():
    x = torch.zeros(2, 3, dtype=torch.float16, requires_grad=True)
    (hc.math.norm(x) + hc.math.std(x) + hc.math.normalize(x).sum()).backward()
    assert not x.grad.any()


@pytest.mark.parametrize("name", [name for name in CALLS if name != "matmul"])
def test_a_dispatch_mode_can_record_the_call_and_the_kernels_run(name, math_kernels):
    def function(x, y):
        return CALLS[name](hc.math, x, y, torch.tensor)

    x, y = tensor(X, "float16"), tensor(Y, "float16")
    assert_same(make_fx(function)(x + 9, y + 9)(x, y), function(x, y))


def test_out_and_dtype_under_dispatch_modes():
    x = tensor(X, "float16")
    with FlopCounterMode(display=False):
        assert hc.math.mul(x, 2, out=x) is x
        total = hc.math.sum(x, (0, 1), dtype=torch.float32)
    assert_same(total, tensor(2 * X.sum(), "float32"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert hc.math.norm(x, 1).shape == (3,)


def test_a_function_mode_sees_the_call_and_the_kernels_run(math_kernels):
    class Naming(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **kwargs or {})

    x, names = tensor(X, "float16"), []
    expected = hc.math.mul(x, 0.1)
    with Naming(), torch.device("meta"):
        got = hc.math.mul(x, 0.1)
    assert_same(got, expected)
    assert names.count("mul") == 1
