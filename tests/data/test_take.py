"""``take``, ``Shards`` and ``Ragged``."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import DTYPES, FEW_SEEDS, as_numpy, assert_same, dense, draw_layout, fenced, laid_out

import halfcat as hc
from halfcat.sources import map_file


def expected(backend, x, index, dtype=None):
    rows = as_numpy(x)[index]
    rows = backend.from_bytes(rows.reshape(-1).view(np.uint8), str(rows.dtype)).reshape(rows.shape)
    return backend.cast(rows, dtype) if dtype else rows


def cut_up(x, rng, count=7):
    cuts = [0, *sorted(rng.integers(0, len(x) + 1, count - 1).tolist()), len(x)]
    return hc.Shards([x[a:b] for a, b in pairwise(cuts)])


@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 8, 9, 16, 31, 32, 33, 64, 65, 128, 129, 500, 2049, 70_000])
def test_rows_of_every_width_stay_within_their_arrays(backend, width, either_path):
    rng = np.random.default_rng(width)
    x = fenced(rng, dense(rng, backend, (50, width), "uint8"))
    index = np.array([0, 49, -1, -50, *rng.integers(0, 50, min(3000, 2**21 // width))])
    for source in (x, cut_up(x, rng)):
        assert_same(hc.take(source, index), expected(backend, x, index))


@pytest.mark.parametrize("seed", FEW_SEEDS)
@pytest.mark.parametrize("dtype", sorted(set(DTYPES)))
def test_any_dtype_and_strides(backend, dtype, seed, either_path):
    rng = np.random.default_rng(seed)
    for shape in ((40,), (40, 5), (40, 3, 1, 2), (40, 3), (40, 2, 3)):
        x = laid_out(rng, backend, shape, dtype, draw_layout(rng, backend, len(shape)))[0]
        index = rng.integers(-40, 40, 100)
        for source in (x, cut_up(x, rng)):
            assert_same(hc.take(source, index), expected(backend, x, index))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("uint8", "float16"),
        ("float16", "float32"),
        ("float32", "bfloat16"),
        ("int32", "int64"),
        ("uint16", "int64"),
        ("int16", "float16"),
        ("uint32", "float32"),
        ("bool", "float32"),
    ],
)
def test_casts_round_as_the_library_does(backend, source, target, either_path):
    rng = np.random.default_rng(0)
    for shape in ((3000,), (3000, 5), (40, 1000)):
        x, index = fenced(rng, dense(rng, backend, shape, source)), rng.integers(0, shape[0], 2 * shape[0])
        with np.errstate(all="ignore"):
            for rows in (x, cut_up(x, rng)):
                got = hc.take(rows, index, dtype=backend.dtype(target))
                assert_same(got, expected(backend, x, index, target), any_nan=True)


@pytest.mark.parametrize("target", ["uint8", "float16"])
def test_long_rows_are_shared_among_tasks(backend, target, either_path):
    values = np.random.default_rng(5).integers(0, 256, (3, 700_001))
    source = backend.array(values, "uint8")
    for rows in (source, hc.Shards([source[:1], source[1:]])):
        got = hc.take(rows, np.array([2, -3]), dtype=backend.dtype(target))
        assert_same(got, backend.array(values[[2, 0]], target))


def test_images_change_their_order_and_dtype_in_one_pass(backend, either_path):
    images = backend.permute(dense(np.random.default_rng(0), backend, (9, 40, 50, 3), "uint8"), (0, 3, 1, 2))
    assert_same(hc.take(images, [8, 0, 3], dtype="float16"), expected(backend, images, [8, 0, 3], "float16"))


def test_overflow_in_a_numpy_cast_warns(either_path):
    with pytest.warns(RuntimeWarning, match="overflow"):
        hc.take(np.full((4, 64), 1e9, np.float32), [1], dtype=np.float16)


@pytest.mark.parametrize("dtype", [">f2", "U3", "O", "M8[s]", "i4,f8"])
def test_dtypes_that_only_numpy_reads(dtype, any_path):
    x, index = np.arange(12).reshape(6, 2).astype(dtype), [5, 0, 2, 0]
    for source in (x, hc.Shards([x[:2], x[2:]])):
        got = hc.take(source, index)
        assert got.dtype == x.dtype and got.tolist() == x[index].tolist()


def test_shards_of_several_memory_orders(any_path):
    x = np.arange(24.0).reshape(6, 4)
    assert_same(hc.take(hc.Shards([x[:3], np.asfortranarray(x[3:])]), [5, 0, 3]), x[[5, 0, 3]])


def test_tensors_that_are_more_than_their_bytes(any_path):
    z = torch.full((3, 2), 1 + 2j)
    assert hc.take(z.conj(), [1]).tolist() == [[1 - 2j] * 2]
    assert hc.take(z.conj().imag, [1]).tolist() == [[-2] * 2]
    x = torch.ones(3, 2, requires_grad=True)
    hc.take(hc.Shards([x, x]), [0, 3, 5], dtype=torch.float16).sum().backward()
    assert x.grad.tolist() == [[2, 2], [0, 0], [1, 1]]
    assert torch.vmap(lambda y: hc.take(y, [1]))(torch.eye(2)).tolist() == [[0], [1]]


@pytest.mark.parametrize(
    "index",
    [
        *(3, -1, [], [[0, 5], [2, 2]], np.uint8([5, 1]), np.arange(6)[::-2], np.arange(6) % 2 == 0),
        *np.s_[1:5, 4:2, ::-2],
        *(np.s_[1, 2], np.s_[2:5, 0], np.s_[[0, 4], 1:], np.s_[..., 1]),
    ],
    ids=str,
)
def test_shards_are_indexed_as_their_join(index, any_path):
    x = np.arange(18).reshape(6, 3)
    got = hc.Shards([x[:2], x[:0], x[2:3], x[3:]])[index]
    assert (type(got), got.shape, got.tolist()) == (type(x[index]), x[index].shape, x[index].tolist())
    assert not np.shares_memory(got, x)


def test_out(backend, any_path):
    x = backend.array(np.arange(4 * 2**16).reshape(4, -1) % 1000, "float32")
    for out in (x * 0, backend.cast(x, "float16"), backend.cat([x, x], 1)[:, ::2]):
        assert hc.take(x, [3, 2, 1, 1], out=out) is out
        assert (as_numpy(out) == as_numpy(x)[[3, 2, 1, 1]]).all()
    before = as_numpy(x).copy()
    with pytest.raises(IndexError):
        hc.take(x * 0, [0, 1, 2, 4], out=x)
    with pytest.raises(hc.ShapeError, match="out has shape"):
        hc.take(x, [0], out=x)
    with pytest.raises(TypeError, match="cannot be cast"):
        hc.take(x, [3, 2, 1, 1], out=backend.cast(x, "int32"))
    assert (as_numpy(hc.take(x, [3, 2, 1, 0], out=x)) == before[::-1]).all()


def test_ragged_rows_may_cross_shards(backend, either_path):
    rng = np.random.default_rng(0)
    values, offsets = dense(rng, backend, (300, 2), "int32"), np.array([5, 5, 6, 150, 299, 300])
    for source in (values, cut_up(values, rng, 20), values[:, 1]):
        ragged, index = hc.Ragged(source, offsets), [3, 0, -1, 2, 3]
        got = hc.take(ragged, index, dtype="int64")
        assert [row.tolist() for row in got] == [ragged[i].tolist() for i in index]


def test_a_slice_of_ragged_rows_shares_their_values():
    ragged = hc.Ragged(np.arange(6), [0, 1, 3, 6])
    assert [row.tolist() for row in ragged[1:]] == [[1, 2], [3, 4, 5]] and len(ragged[2:1]) == 0
    assert ragged[1:].values is ragged.values


def test_several_fields_at_once():
    got = hc.take({"x": np.eye(3), "y": torch.arange(3), "z": None}, [2], dtype=torch.float16)
    assert (got["x"].dtype, got["x"].tolist(), got["y"].tolist(), got["z"]) == (
        "float16",
        [[0, 0, 1]],
        [2],
        None,
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hc.take(np.ones((3, 2)), [0, 3]), IndexError, "index 3 is out of range for 3 rows"),
        (lambda: hc.take(torch.ones(3), [-4]), IndexError, "index -4"),
        (lambda: hc.take(np.ones(3), np.uint64([2**64 - 1])), IndexError, "index 18446744073709551615"),
        (lambda: hc.take(np.ones(0), [0]), IndexError, "index 0"),
        (lambda: hc.take(np.ones(3), [0.5]), TypeError, "indices must be integers"),
        (lambda: hc.take(np.ones(3), [True]), TypeError, "indices must be integers"),
        (lambda: hc.take(np.ones(()), [0]), hc.ShapeError, "0-d"),
        (lambda: hc.take([1, 2], [0]), TypeError, "not a list"),
        (lambda: hc.Shards([]), hc.ShapeError, "no shards"),
        (
            lambda: hc.Shards([np.ones((1, 2)), np.ones((1, 3))]),
            hc.ShapeError,
            r"shard 1 has rows of shape \(3,\)",
        ),
        (lambda: hc.Shards([np.ones(1), np.ones(1, "f2")]), TypeError, "shard 1 has dtype float16"),
        (lambda: hc.Shards([np.ones(1), torch.ones(1)]), TypeError, "shard 1 has dtype torch"),
        (lambda: hc.Ragged(np.ones(5), [0, 3, 2]), ValueError, "fall from 3 to 2 at row 1"),
        (lambda: hc.Ragged(np.ones(5), [0, 6]), ValueError, "to 6, but there are 5 values"),
        (lambda: hc.Ragged(np.ones(5), [-1, 2]), ValueError, "from -1"),
    ],
)
def test_errors_name_the_cause(call, error, message, any_path):
    with pytest.raises(error, match=message):
        call()


def test_offsets_that_are_changed_later_are_not_followed(any_path):
    offsets = np.array([0, 2, 4])
    ragged = hc.Ragged(np.ones(4), offsets)
    offsets[2] = 2**20
    with pytest.raises(IndexError):
        hc.take(ragged, [1])


def test_pickles_refer_to_mapped_files(tmp_path):
    path, x = tmp_path / "rows.bin", np.arange(100_000, dtype=np.int32)
    x.tofile(path)
    shared, private = np.memmap(path, np.int32, "r+"), np.memmap(path, np.int32, "c")
    private[0] = 7
    assert pickle.loads(pickle.dumps(hc.Shards([private])))[0] == 7
    for view in (map_file(path).view(np.int32)[::-3], torch.from_numpy(shared)[5::2]):
        content = pickle.dumps(hc.Ragged(hc.Shards([view, view]), [1, 4]))
        assert len(content) < 1000
        assert_same(pickle.loads(content)[0], hc.take(view, [1, 2, 3]))
    (tmp_path / "new").write_bytes(x.tobytes())
    (tmp_path / "new").replace(path)
    with pytest.raises(ValueError, match="replaced"):
        pickle.loads(content)
    assert pickle.loads(pickle.dumps(hc.Shards([shared])))[-1] == x[-1]
