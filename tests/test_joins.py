"""Shapes, errors, dtypes and ``out=``, on the kernels and on the path that small calls take by default."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import Torch, as_numpy, assert_same, dense, run_python

import halfcat as hc
from halfcat.backends.torch.backend import TORCH

pytestmark = pytest.mark.usefixtures("any_path")


def zeros(backend, *shapes):
    return [backend.array(np.zeros(shape)) for shape in shapes]


@pytest.mark.parametrize(
    ("shapes", "dim", "message"),
    [
        ([(2, 1), (2, 1, 1), (2, 1, 1)], 0, "input 1 has rank 3, but rank 2 is needed"),
        ([(2, 1, 2), (2, 1, 1), (2, 2, 1)], 1, "input 1 has size 1 in dim 2, but size 2 is needed"),
        ([(0,), (2, 3), (0, 4)], 0, "input 2 has size 4 in dim 1, but size 3 is needed"),
        ([], 0, "no inputs"),
        ([(), ()], 0, "input 0 has rank 0"),
        ([(2,), ()], 0, "input 1 has rank 0"),
    ],
)
def test_shape_errors(backend, shapes, dim, message):
    with pytest.raises(hc.ShapeError, match=message) as caught:
        hc.cat(zeros(backend, *shapes), dim)
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, RuntimeError)


def test_stack_skips_nothing(backend):
    with pytest.raises(hc.ShapeError, match="input 1 has size 0 in dim 0, but size 2"):
        hc.stack(zeros(backend, (2,), (0,)))


@pytest.mark.parametrize(
    ("join", "dim"), [(hc.cat, 2), (hc.cat, -3), (hc.stack, 3), (hc.stack, -4), (hc.cat, 2**70)]
)
def test_axis_errors(backend, join, dim):
    with pytest.raises(hc.AxisError, match=f"dim {dim} is out of range") as caught:
        join(zeros(backend, (2, 2), (2, 2)), dim)
    assert all(isinstance(caught.value, kind) for kind in (IndexError, ValueError, np.exceptions.AxisError))


def test_the_ways_to_name_an_axis(backend):
    inputs = [backend.array([[1, 2]]), backend.array([[3, 4]])]
    for got in (hc.cat(inputs, axis=1), hc.cat(tuple(inputs), np.int64(1)), hc.cat(iter(inputs), dim=-1)):
        assert got.tolist() == [[1, 2, 3, 4]]
    assert hc.stack(inputs, axis=2).tolist() == [[[1, 3], [2, 4]]]
    for got in (
        hc.cat([inputs[0].T, backend.array(5)], None),
        hc.cat([inputs[0], backend.array(5)], axis=None),
    ):
        assert got.tolist() == [1, 2, 5]
    with pytest.raises(TypeError, match="not both"):
        hc.cat(inputs, 1, axis=1)
    with pytest.raises(TypeError):
        hc.cat(inputs, 1.0)


def test_an_empty_vector_is_skipped_and_still_promotes(backend):
    x = backend.array(np.ones((1, 2, 3, 4)))
    for dtype in ("float16", "float32", "float64"):
        assert_same(hc.cat([backend.array([], dtype), x], -2), backend.cast(x, dtype))
    assert_same(hc.cat([backend.array([]), backend.array([], "float32")]), backend.array([], "float32"))
    assert hc.cat(zeros(backend, (0, 3), (0, 3))).shape == (0, 3)
    assert hc.stack(zeros(backend, (2, 0), (2, 0)), 1).shape == (2, 2, 0)


@pytest.mark.parametrize("order", [1, -1])
def test_backends_do_not_mix(order):
    tensor = torch.ones(2)
    with pytest.raises(TypeError, match=r"input 1 .* cannot be mixed"):
        hc.cat([np.ones(2, "float32"), tensor][::order])
    tensor.resize_(100)  # it was not exported to NumPy, which would have fixed its size
    with pytest.raises(TypeError, match="out"):
        hc.cat(
            [[np.ones(2, "float32"), torch.ones(2)][::order][0]], out=[torch.ones(2), np.ones(2)][::order][0]
        )


def test_one_tensor_is_not_a_list_of_inputs():
    with pytest.raises(TypeError, match="sequence of arrays or tensors, not a Tensor"):
        hc.cat(torch.ones(2, 2))
    assert hc.cat(np.ones((2, 3))).shape == (6,)


def test_an_empty_input_has_a_say_in_the_memory_order(kernels_only):
    columns = np.ones((5, 4)).T
    inputs = [columns[:1], columns[:0], columns[:1]]
    assert_same(hc.cat(inputs), np.concatenate(inputs))


def test_longlong_stays_longlong(any_path):
    for other in ("l", "i"):
        inputs = [np.ones(3, "q"), np.ones(3, other)]
        assert hc.cat(inputs).dtype.char == np.concatenate(inputs).dtype.char


def test_unusual_numpy_memory(tmp_path):
    values = np.arange(6000, dtype="float16").reshape(60, 100)
    unaligned = np.frombuffer(b"\0" + values.tobytes(), "float16", offset=1).reshape(60, 100)
    np.save(tmp_path / "x.npy", values)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    records = np.zeros((60, 100), [("tag", "u1"), ("value", "f2")])
    records["value"] = values
    for x in (unaligned, mapped, records["value"], values.astype(">f2"), np.asfortranarray(values)):
        for dim in (0, 1):
            assert_same(hc.cat([x, x], dim), np.concatenate([x, x], dim))
        assert_same(hc.stack([x, x], -1), np.stack([x, x], -1))
        assert hc.split(x, 50, 1)[1].tolist() == values[:, 50:].tolist()


@pytest.mark.parametrize(
    "dtype", ["U3", "M8[s]", "V2", "longdouble", "i1,f8", ml_dtypes.float8_e5m2, ml_dtypes.int4]
)
def test_other_fixed_size_dtypes(dtype):
    x = np.arange(12 * np.dtype(dtype).itemsize, dtype="u1").view(dtype).reshape(3, 4)
    assert_same(hc.cat([x, x], 1), np.concatenate([x, x], 1))


def test_what_numpy_dispatches_or_converts():
    class Duck:
        def __array_function__(self, function, types, args, kwargs):
            return function.__name__

    assert hc.cat([np.ones(1), Duck()]) == "concatenate"
    assert hc.stack([Duck()]) == "stack"
    assert hc.cat([[[1, 2]], [[3, 4]]], 1).tolist() == [[1, 2, 3, 4]]
    assert hc.cat([np.array([None]), np.array([{}])]).tolist() == [None, {}]
    masked = hc.cat([np.ones(1), np.ma.array([2.0, 3.0], mask=[True, False])])
    assert masked.tolist() == [1.0, None, 3.0]


def test_lazy_conjugation_and_negation():
    assert hc.cat([torch.tensor([2 + 5j]).conj(), torch.tensor([1j])]).tolist() == [2 - 5j, 1j]
    assert hc.cat([torch.tensor([1 + 2j, 1 + 7j]).conj().imag, torch.ones(1)]).tolist() == [-2, -7, 1]
    assert hc.split(torch.tensor([1 + 2j, 1 + 7j]).conj().imag, 1)[1].tolist() == [-7]


@pytest.mark.parametrize("half", [2, 200_000])
def test_out_may_overlap_the_inputs(backend, half):
    buffer = backend.array(np.arange(2 * half), "int32")
    assert hc.cat([buffer[half:], buffer[:half]], out=buffer) is buffer
    assert_same(as_numpy(buffer), np.roll(np.arange(2 * half, dtype="int32"), half))


def test_overlap_is_found_across_storages():
    memory = np.arange(4.0)
    hc.cat([torch.from_numpy(memory[2:]), torch.from_numpy(memory[:2])], out=torch.from_numpy(memory))
    assert memory.tolist() == [2, 3, 0, 1]


def test_out_keeps_its_address_with_transposed_and_expanded_inputs():
    rng = np.random.default_rng(0)
    first = dense(rng, Torch, (4, 3, 16), "bfloat16").transpose(0, 1)
    second = dense(rng, Torch, (3, 1, 8), "bfloat16").expand(3, 4, 8)
    out = torch.empty(3, 4, 24, dtype=torch.bfloat16)
    address, version = out.data_ptr(), out._version
    hc.cat([first, second], -1, out=out)
    assert out.data_ptr() == address and out._version > version
    assert_same(out, torch.cat([first.contiguous(), second.contiguous()], -1))


def test_a_refused_out_is_untouched(backend):
    out = backend.array([7, 7], "int32")
    with pytest.raises(TypeError, match=r"input 1 has dtype .*float16") as caught:
        hc.cat([backend.array([1], "int32"), backend.array([1])], out=out)
    assert isinstance(caught.value, RuntimeError)
    with pytest.raises(hc.ShapeError, match="input 1"):
        hc.cat([backend.array([1], "int32"), backend.array([[1]], "int32")], out=out)
    with pytest.raises(TypeError, match="dtype or out"):
        hc.cat([backend.array([1, 2], "int32")], out=out, dtype=out.dtype)
    assert out.tolist() == [7, 7]


def test_numpy_out_must_fit_and_be_writable():
    with pytest.raises(hc.ShapeError, match=r"out has shape \(3,\), but shape \(2,\)"):
        hc.cat([np.ones(2)], out=np.ones(3))
    with pytest.raises(ValueError, match="read-only"):
        hc.cat([np.ones(2)], out=np.frombuffer(bytes(16)))


def test_torch_out_follows_torch():
    x = torch.ones(2, 3)
    assert hc.stack([x, x], out=torch.empty(0)).shape == (2, 2, 3)
    with pytest.raises(RuntimeError, match="single memory location"):
        hc.cat([x], out=torch.zeros(1, 3).expand(2, 3))
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        hc.cat([x.clone().requires_grad_()], out=torch.zeros(2, 3))
    with torch.inference_mode():
        frozen = hc.cat([x], out=torch.zeros(2, 3))
    with pytest.raises(RuntimeError, match="inference"):
        hc.cat([x], out=frozen)


def test_a_lazy_clone_as_out_leaves_its_original_alone():
    original = torch.zeros(4)
    hc.cat([torch.ones(4)], out=torch._lazy_clone(original))
    assert original.tolist() == [0] * 4


def test_a_freed_storage_is_not_read():
    x = torch.ones(100_000)
    x.untyped_storage().resize_(0)
    assert "torch joins" in hc.explain([x])


def test_a_result_too_large_to_allocate_raises(backend):
    huge = backend.broadcast(backend.array([1]), (2**46,))
    with pytest.raises((MemoryError, RuntimeError)):
        hc.cat([huge, huge])


def test_overlap_is_handled_where_it_cannot_be_seen():
    x = torch.arange(8.0).view(4, 2)
    with torch.device("cpu"):
        hc.cat([x[2:, 0], x[:2, 0]], out=x[:, 0])
    assert x[:, 0].tolist() == [4, 6, 0, 2]
    tagged = torch.arange(4.0).as_subclass(type("Tagged", (torch.Tensor,), {}))
    hc.split(tagged, 2, out=[tagged[2:], tagged[:2]])
    array = np.arange(4.0)
    hc.cat([memoryview(array)[2:], memoryview(array)[:2]], out=array)
    assert tagged.tolist() == array.tolist() == [2, 3, 0, 1]


def test_flattened_numbers_promote_as_in_numpy():
    assert_same(hc.cat([np.ones(2, "float16"), 1.0], None), np.ones(3, "float16"))


def test_the_rule_of_casts_is_torchs():
    dtypes = (torch.bool, torch.uint8, torch.int64, torch.half, torch.float64, torch.complex64)
    assert all(TORCH.can_cast(a, b) == torch.can_cast(a, b) for a in dtypes for b in dtypes)


def test_cast_pieces_of_one_layout_and_different_widths(backend):
    """They share a kernel, which was chosen for the first one's width."""
    column = backend.array(np.arange(5000)[:, None] % 1000)
    inputs = [backend.broadcast(column, (5000, width)) for width in (2, 3, 5)]
    assert_same(
        as_numpy(hc.cat(inputs, 1, dtype=backend.dtype("float32"))),
        as_numpy(backend.cast(backend.cat(inputs, 1), "float32")),
    )


def test_mappings_are_joined_key_by_key(backend):
    x, y = backend.array([[1, 2]]), backend.array([3], "int64")
    inputs = [{"x": x, "inner": {"y": y}}, {"inner": {"y": y + 1}, "x": x}]
    joined, stacked = hc.cat(inputs), hc.stack(inputs, -1)
    assert_same(joined["x"], backend.cat([x, x]))
    assert (joined["inner"]["y"].tolist(), stacked["inner"]["y"].tolist()) == ([3, 4], [[3, 4]])
    with pytest.raises(hc.ShapeError, match=r"input 1 has the keys \['x'\]"):
        hc.cat([inputs[0], {"x": x}])
    with pytest.raises(hc.ShapeError, match="input 1 has size 1") as caught:
        hc.cat([{"x": x}, {"x": x[:, :1]}])
    assert "'x'" in caught.value.__notes__[0]


def test_tensordicts_go_to_torch():
    from tensordict import TensorDict

    rows = TensorDict({"x": torch.ones(3, 2), "y": torch.arange(3)}, batch_size=[3])
    joined, stacked = hc.cat([rows, rows]), hc.stack([rows, rows], 1)
    assert (type(joined), joined.batch_size, stacked["x"].shape) == (TensorDict, (6,), (3, 2, 2))


def test_the_libraries_own_names_may_be_given_to_halfcat():
    run_python("""
        import numpy as np, torch, halfcat as hc
        torch.cat = np.concatenate = hc.cat
        torch.stack = hc.stack
        assert torch.cat([torch.ones(2)] * 2).shape == torch.stack([torch.ones(())] * 4).shape == (4,)
        assert np.concatenate([np.ones((2, 2)), np.ones(0)]).shape == (2, 2)
        assert np.concatenate([np.ones((2, 2)).T, 1], axis=None).shape == (5,)
    """)


@pytest.mark.parametrize("place", [2, 3, 70, -1])
def test_one_odd_input_among_many_alike(backend, kernels_only, place):
    """Inputs that are like the one before are read by a shortcut, which must notice each difference."""
    x = backend.array(np.arange(48).reshape(12, 4))
    cast = backend.cast(x[:2], "float32")
    for odd in ([x[:3]], [x[:0]], [x[::2][:2]], [x[::2][:1], x[::2]], [x[:4].T], [cast], [x[0, :0]]):
        inputs = [x[i % 10 :][:2] for i in range(150)]
        inputs[place:place] = odd
        assert_same(hc.cat(inputs), backend.cat([piece for piece in inputs if piece.ndim == 2]))


def test_one_misshapen_input_among_many_alike(backend):
    x = backend.array(np.ones((2, 4)))
    for odd in (x[:, :3], x[:, :, None]):
        with pytest.raises(hc.ShapeError, match="input 300 has"):
            hc.cat([*[x] * 300, odd, x])


def test_one_special_tensor_among_many_alike():
    rows = [torch.full((4,), float(i)) for i in range(300)]
    hc.stack(rows)
    assert hc.stack([*rows, torch.ones(4, requires_grad=True)]).requires_grad
    strided = [torch.ones(8)[::2]] * 300
    assert hc.stack([*strided, torch.full((4,), 2j).conj().imag])[-1].tolist() == [-2] * 4
    for nbytes in (0, 12):
        shrunk = torch.ones(4)
        shrunk.untyped_storage().resize_(nbytes)
        assert hc.explain([*rows, shrunk]).startswith("torch joins")
