"""Autograd, and the features of torch that must see the call themselves."""

import copy

import numpy as np
import pytest
import torch
from support import assert_same, run_python
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import halfcat as hc


@pytest.fixture(autouse=True)
def loaded():
    with hc.options(delegate=False):
        hc.cat([torch.ones(1)])
        hc.cat([np.ones(1)])
        yield


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda *xs: hc.cat(xs, -1), [(2, 3), (0,), (2, 0), (2, 1)]),
        (lambda a, b: hc.cat([a.T, b, a.T], 0), [(2, 3), (1, 2)]),
        (lambda *xs: hc.stack(xs, 1), [(2, 3), (2, 3)]),
        (lambda *xs: hc.stack(xs, -1), [(), ()]),
        (lambda x: hc.split(x, [1, 0, 3], 1)[2], [(2, 4)]),
        (lambda x: hc.stack(hc.unstack(x, -1)[::2]), [(2, 4)]),
        (lambda x: hc.cat(hc.chunk(x, 2)[::-1]), [(3, 2)]),
    ],
)
def test_first_and_second_derivatives(kernels_only, function, shapes):
    assert torch.autograd.gradcheck(lambda *xs: function(*xs) ** 3, leaves(*shapes))
    assert torch.autograd.gradgradcheck(lambda *xs: function(*xs) ** 3, leaves(*shapes))


def test_gradients_take_each_inputs_dtype(kernels_only):
    half, parameter = torch.ones(2, dtype=torch.half, requires_grad=True), torch.nn.Parameter(torch.ones(1))
    result = hc.cat([half, torch.ones(1, dtype=torch.uint8), parameter])
    result.mul_(torch.arange(4)).sum().backward()
    assert_same(half.grad, torch.tensor([0, 1], dtype=torch.half))
    assert_same(parameter.grad, torch.tensor([3.0]))


def test_no_grad_and_inference_mode(kernels_only):
    (x,) = leaves((3,))
    with torch.no_grad():
        assert not hc.cat([x]).requires_grad
    with torch.inference_mode():
        made = hc.split(hc.cat([x]), 2)[0]
    assert made.is_inference() and not hc.cat([made]).is_inference()


def test_writing_out_invalidates_a_saved_tensor(kernels_only):
    for write in (
        lambda out: hc.cat([torch.ones(3)], out=out),
        lambda out: hc.split(torch.ones(3), 3, out=[out]),
    ):
        saved = torch.zeros(3)
        loss = (torch.ones(3, requires_grad=True) * saved).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_forward_ad_vmap_and_autocast():
    x = torch.randn(4, 3)
    with forward_ad.dual_level():
        joined = hc.cat([x, forward_ad.make_dual(x, torch.ones(4, 3))])
        assert forward_ad.unpack_dual(joined).tangent.sum() == 12
    assert_same(torch.vmap(lambda row: hc.cat(hc.split(row, 1)[::-1]))(x), x.flip(1))
    assert_same(torch.func.grad(lambda v: hc.stack([v, v]).sum())(x), torch.full((4, 3), 2.0))
    with torch.autocast("cpu"):
        assert_same(hc.cat([x, x.bfloat16()]), torch.cat([x, x.bfloat16()]))


def test_modes_and_subclasses_see_the_call():
    seen = []

    def record(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **kwargs or {})

    x = torch.ones(2)
    with type("Functions", (TorchFunctionMode,), {"__torch_function__": record})():
        hc.cat([x])
    with type("Operators", (TorchDispatchMode,), {"__torch_dispatch__": record})():
        hc.cat([x])
    assert torch.cat in seen and torch.ops.aten.cat.default in seen
    tagged = x.as_subclass(type("Tagged", (torch.Tensor,), {}))
    assert type(hc.cat([x, tagged])) is type(hc.split(tagged, 1)[0]) is type(tagged)


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_plain_memory():
    assert hc.cat([torch.empty(2, device="meta")] * 2).shape == (4,)
    with FakeTensorMode():
        assert hc.stack([torch.empty(2)] * 3).shape == (3, 2)
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    assert hc.cat([quantized, quantized]).dequantize().tolist() == [1] * 4
    assert hc.cat([torch.ones(1), torch._efficientzerotensor(2)]).tolist() == [1, 0, 0]
    sparse = torch.eye(2, dtype=torch.half).to_sparse()
    assert hc.stack([sparse, sparse]).to_dense().tolist() == [torch.eye(2).tolist()] * 2


def rearranged(a, b):
    joined = hc.cat([a, b], axis=1)
    return hc.stack([*hc.split(joined, [3, 3], 1), *hc.chunk(joined, 2, 1)]) + hc.unstack(a)[0]


@pytest.mark.filterwarnings("ignore")
def test_tracing_records_the_operations():
    a, b = torch.randn(2, 3), torch.randn(2, 3)
    traced = torch.jit.trace(rearranged, (torch.zeros(2, 3), torch.zeros(2, 3)))
    assert_same(traced(a, b), rearranged(a, b))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_has_no_graph_break(dynamic):
    compiled = torch.compile(rearranged, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    a, b = torch.randn(2, 3), torch.randn(2, 3)
    assert_same(compiled(a, b), rearranged(a, b))


def test_compile_keeps_sizes_symbolic():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    grow = torch.compile(
        lambda a: hc.split(hc.cat([a, a]), [1, 2 * len(a) - 1])[1],
        backend=backend,
        dynamic=True,
        fullgraph=True,
    )
    assert [len(grow(torch.ones(n))) for n in (3, 4, 50_000)] == [5, 7, 99_999]
    assert len(graphs) == 1


def test_compile_as_the_first_call_and_of_numpy_code():
    run_python("""
        import numpy as np, torch, halfcat as hc
        twice = torch.compile(lambda x: hc.cat([x, x]) + 1, backend="eager", fullgraph=True)
        assert twice(torch.ones(100_000)).sum() == 400_000
        assert twice(np.ones(100_000)).sum() == 400_000
    """)


@pytest.mark.parametrize("call", [hc.cat, hc.pad_stack, lambda xs: hc.chunk(xs[0], 2)[0]])
def test_an_undefined_gradient_stays_undefined(kernels_only, call):
    class Blocks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    inputs = leaves((4,), (2,))
    Blocks.apply(call(inputs)).sum().backward()
    assert inputs[0].grad is None


def test_batched_gradients_through_padding():
    jacobian = torch.autograd.functional.jacobian(
        lambda a: hc.pad_stack([a, a[:1]]).sum(1), torch.ones(2), vectorize=True
    )
    assert jacobian.tolist() == [[1, 1], [1, 0]]


def test_out_compiles_and_export_keeps_sizes_symbolic():
    def into(x):
        return hc.split(hc.cat([x, x], out=torch.empty(4)), 2, out=[torch.empty(2), torch.empty(2)])[1]

    assert torch.compile(into, backend="eager", fullgraph=True)(torch.arange(2.0)).tolist() == [0, 1]
    module = type(
        "Tail", (torch.nn.Module,), {"forward": lambda self, x: hc.split(x, [1, x.shape[0] - 1])[1]}
    )()
    exported = torch.export.export(
        module, (torch.ones(5),), dynamic_shapes=({0: torch.export.Dim("n", min=4)},)
    )
    assert exported.module()(torch.ones(9)).shape == (8,)


def test_sparse_tensors_unstack():
    assert hc.unstack(torch.eye(2).to_sparse())[1].to_dense().tolist() == [0, 1]


@pytest.mark.parametrize("on_kernels", [True, False])
def test_autocast_refuses_no_half_type(on_kernels, without_kernels):
    if not on_kernels:
        without_kernels()
    x, buffer = torch.ones(4, dtype=torch.float16), hc.Buffer()
    with torch.autocast("cpu"):
        buffer.append(x)
        results = hc.cat([x]), hc.pad_stack([x, x[:1]])[0], hc.collate([x])[0], copy.copy(buffer).data
        assert hc.math.astype(x, torch.float32).dtype == torch.float32
    for result in results:
        assert_same(result, x)
