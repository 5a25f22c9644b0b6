import warnings

import numpy as np
import pytest
import torch
from onnx import helper
from onnx.backend.test.case import node
from support import NumPy, as_numpy, assert_same, dense, draw_shape

import halfcat as hc
from halfcat import caffe2
from halfcat.caffe2 import Cost, TensorSpec

pytestmark = pytest.mark.usefixtures("any_path")


def spec(x):
    return TensorSpec(tuple(x.shape), x.dtype)


@pytest.fixture(scope="module")
def onnx_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = node.collect_testcases()
    return [case for case in cases if [n.op_type for n in case.model.graph.node] in (["Concat"], ["Split"])]


def test_the_onnx_node_cases(backend, onnx_cases):
    operators = set()
    for case in onnx_cases:
        (operator,), ((arrays, expected),) = case.model.graph.node, case.data_sets
        axis = next((helper.get_attribute_value(a) for a in operator.attribute if a.name == "axis"), 0)
        inputs = [backend.array(array, array.dtype.name) for array in arrays]
        if operator.op_type == "Concat":
            got = caffe2.concat(inputs, axis=axis)[:1]
        elif len(inputs) == 2:
            got = caffe2.split(inputs[0], split=inputs[1], axis=axis)
        elif arrays[0].shape[axis] % len(expected) == 0:
            got = caffe2.split(inputs[0], len(expected), axis=axis)
        else:  # ONNX's uneven split is torch's chunk, which Caffe2 refuses
            got = hc.chunk(inputs[0], len(expected), axis)
        for piece, wanted in zip(got, expected, strict=True):
            assert_same(as_numpy(piece), as_numpy(wanted))
        operators.add(operator.op_type)
    assert operators == {"Concat", "Split"} and len(onnx_cases) > 20


@pytest.mark.parametrize("seed", range(20))
def test_split_undoes_concat_and_inference_agrees(backend, seed):
    rng = np.random.default_rng([6, seed])
    rank, add_axis = int(rng.integers(1, 5)), bool(seed % 2)
    shape, axis, inputs = draw_shape(rng, rank, 3000), int(rng.integers(-rank, rank + add_axis)), []
    for _ in range(rng.integers(1, 6)):
        if not add_axis:
            shape[axis] = int(rng.integers(0, 5))
        inputs.append(dense(rng, backend, shape))
    where = {"axis": axis, "add_axis": add_axis}

    output, info = caffe2.concat(inputs, **where)
    assert_same(output, (backend.stack if add_axis else backend.cat)(inputs, axis))
    assert_same(info, backend.array([1 if add_axis else x.shape[axis] for x in inputs], "int32"))
    assert caffe2.infer_concat([*map(spec, inputs)], **where) == (spec(output), spec(info))
    assert caffe2.infer_split(spec(output), split=info, **where) == tuple(map(spec, inputs))
    for piece, x in zip(caffe2.split(output, split=info, **where), inputs, strict=True):
        assert_same(piece, x)


def test_orders_name_the_channel_axis():
    x = TensorSpec((2, 4, 6, 8), "float16")
    assert (
        caffe2.infer_concat([x, x])[0]
        == caffe2.infer_concat([x, x], order="NCHW")[0]
        == ((2, 8, 6, 8), "float16")
    )
    assert caffe2.infer_split(x, 2, order="NHWC")[0].shape == (2, 4, 6, 4)


def test_split_by_lengths(backend):
    x = backend.array(np.arange(12).reshape(1, 12))
    for lengths, scaling in (([1, 3, 0, 0, 6, 2], False), (backend.array([1, 0, 0, 0, 1, 1], "int32"), True)):
        pieces = caffe2.split_by_lengths(x, lengths, 3, use_scaling_lengths=scaling)
        assert [piece.tolist() for piece in pieces] == [[[0, 1, 2, 3]], [[]], [[*range(4, 12)]]]
        assert caffe2.infer_split_by_lengths(x, lengths, 3, use_scaling_lengths=scaling) == tuple(
            map(spec, pieces)
        )


X = NumPy.array(np.ones((2, 6)))


@pytest.mark.parametrize(
    ("name", "args", "keywords", "error", "message"),
    [
        ("concat", ([X, X],), {"axis": 1, "order": "NCHW"}, ValueError, "not both"),
        ("concat", ([X, X],), {"add_axis": True}, ValueError, "add_axis needs axis"),
        ("concat", ([X, X],), {"order": "nchw"}, ValueError, "'NCHW' or 'NHWC'"),
        ("concat", ([X, X],), {"order": "NHWC"}, hc.AxisError, "dim 3"),
        ("concat", ([X, X.astype("f4")],), {}, TypeError, "input 1 has dtype float32"),
        ("concat", ([X, NumPy.array([])],), {}, hc.ShapeError, "input 1 has rank 1"),
        ("concat", ([],), {}, hc.ShapeError, "no inputs"),
        ("concat", ([np.broadcast_to(X[0, 0], (1, 2**31))],), {}, hc.ShapeError, "int32"),
        ("split", (X, 4), {}, hc.ShapeError, "size 6 in dim 1, which 4 outputs do not divide"),
        ("split", (X,), {}, ValueError, "num_outputs or split"),
        ("split", (X, 0), {}, hc.ShapeError, "positive"),
        ("split", (X,), {"split": [7, -1]}, hc.ShapeError, "negative"),
        ("split", (X,), {"split": np.array([3.0, 3.0])}, TypeError, "integers"),
        ("split", (X, 3), {"split": [3, 3]}, hc.ShapeError, "2 sizes, but num_outputs is 3"),
        ("split", (X, 3), {"axis": 1, "add_axis": True}, hc.ShapeError, "needs 6 outputs"),
        ("split_by_lengths", (X, [1, 2, 3], 2), {}, hc.ShapeError, "3 lengths"),
        ("split_by_lengths", (X, [1, 2], 2), {}, hc.ShapeError, "add up to 3"),
        ("split_by_lengths", (X, [7, -1], 1), {}, hc.ShapeError, "negative"),
        ("split_by_lengths", (X, [1, 3], 2), {"use_scaling_lengths": True}, hc.ShapeError, "does not divide"),
        ("split_by_lengths", (X, [0, 0], 2), {"use_scaling_lengths": True}, hc.ShapeError, "add up to 0"),
    ],
)
def test_operators_and_inference_raise_alike(name, args, keywords, error, message):
    for function in (name, f"infer_{name}"):
        with pytest.raises(error, match=message):
            getattr(caffe2, function)(*args, **keywords)


def test_an_extent_past_int32_is_refused_before_anything_is_allocated():
    with pytest.raises(hc.ShapeError, match="int32"):
        caffe2.concat([np.broadcast_to(X[0, 0], (2**20, 2**31))])


def test_costs(backend):
    x, sizes = backend.array(np.ones((2, 3)), "int32"), backend.array([1, 1, 1], "int32")
    assert caffe2.split_cost(x, split=sizes) == Cost(0, 36, 24, 0)
    assert caffe2.split_cost(spec(x), split=[1, 1, 1]) == Cost(0, 24, 24, 0)
    assert caffe2.concat_cost(caffe2.infer_split(x, 3)) == Cost(0, 24, 36, 0)


def test_gradients():
    def mixed(a, b):
        output, info = caffe2.concat([a, b], axis=-1, add_axis=True)
        first = caffe2.split(output, split=info, axis=-1, add_axis=True)[0]
        return (caffe2.split_by_lengths(output, [1, 1, 1, 0], 2)[0] ** 2, first * b)

    inputs = [torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(mixed, inputs) and torch.autograd.gradgradcheck(mixed, inputs)
