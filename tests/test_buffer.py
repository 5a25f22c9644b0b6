import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_same, dense, draw_layout, laid_out

import halfcat as hc


def assert_holds(got, expected):
    """A buffer's view has room to spare, so its strides are its own."""
    assert_same(*(x.contiguous() if torch.is_tensor(x) else np.ascontiguousarray(x) for x in (got, expected)))


@pytest.mark.parametrize("window", [None, 1, 7])
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int64"])
def test_every_view_is_and_stays_the_repeated_cat(backend, dim, window, dtype, any_path):
    rng, buffer, inputs, views = np.random.default_rng(5), hc.Buffer(dim, window=window), [], []
    for extent in [0, *[1] * 20, *rng.integers(0, 12, 20).tolist(), *[2] * 10]:
        shape = [2, 3, 4]
        shape[dim] = extent
        inputs.append(laid_out(rng, backend, shape, dtype, draw_layout(rng, backend, 3))[0])
        views.append(buffer.append(inputs[-1]))
        assert len(buffer) == views[-1].shape[dim]
    assert_holds(buffer.data, views[-1])
    buffer.clear()
    buffer.append(inputs[-1])
    for count, view in enumerate(views, 1):
        last = (*[slice(None)] * (dim % 3), slice(-window if window else 0, None))
        assert_holds(view, backend.cat(inputs[:count], dim)[last])


def test_memory_is_freed_with_the_last_view(backend, any_path):
    buffer = hc.Buffer()
    views = [buffer.append(backend.array([i])) for i in range(3)]
    memory = weakref.ref(views[-1].base if backend.name == "numpy" else views[-1].untyped_storage())
    del buffer, views[:2]
    assert memory() is not None
    assert views.pop().tolist() == [0, 1, 2]
    assert memory() is None


def test_torch_compile_can_run_a_loop_of_appends(any_path):
    buffer = hc.Buffer()
    buffer.append(torch.ones(1))
    step = torch.compile(lambda x: buffer.append(x * 2).sum(), backend="eager")
    assert [step(torch.ones(1)).item() for _ in range(3)] == [3, 5, 7]


@pytest.mark.parametrize("window", [None, 5])
def test_appends_compile_whole_and_mix_with_plain_ones(window):
    torch.compiler.reset()
    buffer, views = hc.Buffer(1, window=window, dtype=torch.float16), []
    step = torch.compile(lambda x: buffer.append(x * 2), backend="aot_eager", fullgraph=True)
    inputs = [torch.full((2, 1, 3), float(i)) for i in range(24)]
    for i, x in enumerate(inputs):
        views.append(buffer.append(x * 2) if i in (12, 13, 18) else step(x))
    for count, view in enumerate(views, 1):
        assert_holds(view, (torch.cat(inputs[:count], 1) * 2).half()[:, -(window or 0) :])


def test_a_buffer_can_be_made_in_a_compiled_function():
    def whole(x):
        buffer = hc.Buffer()
        buffer.append(x), buffer.append(x + 1)
        return buffer.data * len(buffer)

    assert torch.compile(whole, backend="eager", fullgraph=True)(torch.ones(1)).tolist() == [2, 4]


@pytest.mark.parametrize("length", [4, 50_000])
def test_threads_lose_no_append(backend, length):
    def append(value):
        x = backend.array(np.full((1, length), value))
        return all((buffer.append(x)[-1] == value).all() and len(buffer.data) for _ in range(100))

    buffer = hc.Buffer()
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(append, range(4)))
    assert sorted(buffer.data[:, -1].tolist()) == sorted([0, 1, 2, 3] * 100)


def test_a_large_window_has_little_spare_room():
    buffer, x = hc.Buffer(window=64), np.ones((8, 1 << 18), np.uint8)
    assert max(len(buffer.append(x).base) for _ in range(24)) == 85


@pytest.mark.parametrize(
    ("value", "path"), [(hc.Buffer(), "halfcat"), (hc.caffe2.TensorSpec((2,), "f2"), "halfcat.caffe2")]
)
def test_pickles_name_a_public_path_and_a_version(value, path):
    stored = pickle.dumps(value, 0)
    assert f"c{path}\n{type(value).__name__}\n".encode() in stored and repr(pickle.loads(stored)) == repr(
        value
    )
    with pytest.raises(ValueError, match="newer halfcat"):
        value.__setstate__(value.__getstate__() | {"version": 2})


def test_a_buffer_can_be_copied_under_autocast():
    buffer = hc.Buffer()
    with torch.autocast("cpu"):
        buffer.append(torch.ones(2).half())
        assert copy.copy(buffer).append(torch.ones(1).half()).tolist() == [1] * 3


def test_a_first_append_compiles_whole():
    buffer = hc.Buffer()
    assert torch.compile(buffer.append, backend="eager", fullgraph=True)(torch.ones(2)).tolist() == [1, 1]


def test_appends_of_any_extent_reach_the_kernels(backend, monkeypatch):
    rng, buffer = np.random.default_rng(1), hc.Buffer(1)
    inputs = [dense(rng, backend, (3, extent, 2)) for extent in rng.integers(1, 9, 30).tolist()]
    with hc.options(delegate=False):
        buffer.append(inputs[0])
        monkeypatch.setattr(buffer, "_written", lambda x: pytest.fail("Python checked the input"))
        assert_holds([buffer.append(x) for x in inputs[1:]][-1], backend.cat(inputs, 1))


def test_large_appends(backend):
    rng, buffer = np.random.default_rng(0), hc.Buffer(axis=1)
    inputs = [dense(rng, backend, (64, 40, 128)) for _ in range(5)]
    for x in inputs:
        buffer.append(x)
    assert_holds(buffer.data, backend.cat(inputs, 1))


@pytest.mark.parametrize(("window", "most_moves", "most_rows"), [(None, 12, 4000), (100, 27, 200)])
def test_memory_is_seldom_replaced_and_stays_in_proportion(window, most_moves, most_rows):
    buffer = hc.Buffer(window=window)
    storages = [buffer.append(np.ones((1, 64))).base for _ in range(2000)]
    assert len(set(map(id, storages))) <= most_moves
    assert max(map(len, storages)) <= most_rows


def test_dtypes_are_promoted_as_by_cat(backend, any_path):
    buffer, inputs = (
        hc.Buffer(),
        [backend.array([1, 2], name) for name in ("uint8", "float16", "float32", "uint8")],
    )
    views = [buffer.append(x) for x in inputs]
    for count, view in enumerate(views, 1):
        assert_holds(view, backend.cat(inputs[:count]))


def test_dtype_casts_each_input(backend, any_path):
    buffer = hc.Buffer(dtype=backend.dtype("float16"))
    for value in (2049, 2051, 2049, 2051):
        buffer.append(backend.array([value], "float32"))
    assert_holds(buffer.data, backend.array([2048, 2052] * 2))


def test_an_input_of_shape_0_is_skipped(backend):
    buffer, nothing, block = hc.Buffer(-2), backend.array([]), backend.array([[1, 2]])
    for x in (nothing, block, nothing, block):
        buffer.append(x)
    assert_holds(buffer.data, backend.array([[1, 2], [1, 2]]))


def test_it_can_append_its_own_contents(backend, any_path):
    buffer = hc.Buffer()
    buffer.append(backend.array([1, 2]))
    for _ in range(3):
        buffer.append(buffer.data)
    assert_holds(buffer.data, backend.array([1, 2] * 8))


def test_clear_allows_another_shape_and_backend():
    buffer = hc.Buffer()
    buffer.append(np.ones((2, 3)))
    buffer.clear()
    assert len(buffer) == 0
    with pytest.raises(hc.ShapeError, match="nothing has been appended"):
        _ = buffer.data
    assert buffer.append(torch.ones(1, 5)).shape == (1, 5)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_a_copy_grows_on_its_own(backend, duplicate):
    first = hc.Buffer(window=3)
    first.append(backend.array([1, 2]))
    second = duplicate(first)
    views = first.append(backend.array([3, 4])), second.append(backend.array([5, 6]))
    assert [view.tolist() for view in views] == [[2, 3, 4], [2, 5, 6]]


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(1, 4), hc.ShapeError, r"shape \(1, 4\), but the buffer holds \(2, 3\)"),
        (torch.ones(3), hc.ShapeError, r"shape \(3,\)"),
        (np.ones((1, 3), np.float32), TypeError, "arrays and tensors cannot be mixed"),
        (torch.ones(1, 3, device="meta"), RuntimeError, "on meta, but the buffer is on cpu"),
        (torch.ones(1, 3).to_sparse(), TypeError, "dense"),
        (torch.ones(1, 3, requires_grad=True), RuntimeError, r"detach\(\)"),
    ],
)
def test_a_refused_input_changes_nothing(x, error, message, any_path):
    buffer = hc.Buffer()
    buffer.append(torch.zeros(2, 3)[:1])
    buffer.append(torch.zeros(2, 3)[:1])
    with pytest.raises(error, match=message):
        buffer.append(x)
    assert buffer.append(torch.zeros(1, 3)).tolist() == [[0] * 3] * 3


def test_bad_first_inputs_and_options():
    with pytest.raises(hc.AxisError):
        hc.Buffer(2).append(np.ones((1, 2)))
    with pytest.raises(hc.ShapeError, match="rank 0"):
        hc.Buffer().append(torch.tensor(1.0))
    with pytest.raises(TypeError, match="MaskedArray"):
        hc.Buffer().append(np.ma.masked_all(2))
    with pytest.raises(TypeError, match="cannot be cast"):
        hc.Buffer(dtype=np.int32).append(np.ones(2))
    with pytest.raises(TypeError, match=r"must be a torch\.dtype"):
        hc.Buffer(dtype="float16").append(torch.ones(2))
    with pytest.raises(ValueError, match="window"):
        hc.Buffer(window=0)


def test_gradients_flow_past_a_view_although_more_was_appended(any_path):
    buffer, weight = hc.Buffer(), torch.ones((), requires_grad=True)
    sum((buffer.append(torch.ones(1)) * weight).sum() for _ in range(4)).backward()
    assert weight.grad == 1 + 2 + 3 + 4


def test_grad_modes_may_change_between_appends(any_path):
    buffer = hc.Buffer()
    with torch.inference_mode():
        buffer.append(torch.ones(2))
    buffer.append(torch.ones(1))
    with torch.no_grad():
        buffer.append(torch.nn.Parameter(torch.ones(1)))
    assert buffer.data.tolist() == [1] * 4
    assert not buffer.data.requires_grad


@pytest.mark.parametrize(
    "device",
    ["meta", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))],
)
def test_other_devices(device):
    buffer, inputs = hc.Buffer(1, window=6), [torch.full((2, 1, 4), i, device=device) for i in range(20)]
    for x in inputs:
        buffer.append(x)
    torch.testing.assert_close(buffer.data, torch.cat(inputs[-6:], 1))


@pytest.mark.parametrize("delegate", [False, True])
def test_autograd_notices_a_write_through_another_view(delegate):
    buffer = hc.Buffer()
    with hc.options(delegate=delegate):
        for _ in range(3):
            view = buffer.append(torch.ones(1))
    loss = (view * torch.ones(3, requires_grad=True)).sum()
    buffer.data.mul_(5)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_tangent_is_refused():
    buffer = hc.Buffer()
    buffer.append(torch.ones(2))
    with pytest.raises(RuntimeError, match="cannot record gradients"):
        torch.func.jvp(buffer.append, (torch.ones(2),), (torch.ones(2),))


def test_spare_room_holds_nothing_of_earlier_results():
    hc.cat([torch.full((1 << 19,), 7.0)])
    view = hc.Buffer().append(torch.ones(1 << 18))
    assert view.as_strided((1 << 19,), (1,)).max() == 1


def test_strings_need_a_length():
    with pytest.raises(TypeError, match="no length"):
        hc.Buffer(dtype=str).append(np.array(["abc"]))


def test_a_torch_without_its_private_dual_level(monkeypatch):
    public = SimpleNamespace(unpack_dual=torch.autograd.forward_ad.unpack_dual)
    monkeypatch.setattr(torch.autograd, "forward_ad", public)
    assert hc.Buffer().append(torch.ones(2)).tolist() == [1, 1]
