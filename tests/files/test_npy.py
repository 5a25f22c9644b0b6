"""Joins and splits of .npy files, against what NumPy gives for the loaded arrays."""

import os
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy_format
from support import NumPy, assert_same, dense, draw_shape

import halfcat as hc
from halfcat.backends.numpy.backend import NUMPY

FLOATS = ["float16", "bfloat16", "float32", "float64"]


def joined(names, *arguments, **options):
    hc.files.cat(names, "out.npy", *arguments, force=True, **options)
    return np.load("out.npy")


def as_saved(rng, array):
    """In either memory order and either byte order."""
    array = np.asfortranarray(array) if rng.random() < 0.4 else array
    return array.astype(array.dtype.newbyteorder()) if rng.random() < 0.15 else array


def same_bits(got, expected):
    assert_same(np.ascontiguousarray(got), np.ascontiguousarray(expected))


@pytest.mark.parametrize("seed", range(120))
def test_random_shards_join_and_split_back(seed, shards, tile_bytes, monkeypatch):
    rng = np.random.default_rng(seed)
    tile_bytes(int(rng.choice([100, 700, 5000, 1 << 20])))
    shape = draw_shape(rng, rng.integers(1, 5), 300)
    dim, dtype = int(rng.integers(-len(shape), len(shape))), rng.choice(["f2", "f2", "u1", "f4", "c16"])
    sections = [(1,), (1,), (2, 1, 1), (1, 3)][seed % 4]
    pieces = []
    for units in rng.integers(0, 2 + shape[dim] // 4, rng.integers(1, 6)):
        shape[dim] = units * sum(sections)
        pieces.append(dense(rng, NumPy, shape, dtype))
    ends = np.cumsum(sections)[:-1]
    parts = [np.split(piece, ends * piece.shape[dim] // sum(sections), dim) for piece in pieces]
    expected = np.concatenate([part[k] for k in range(len(sections)) for part in parts], dim)
    rule = f"*={dim}:{','.join(map(str, sections))}"
    if seed % 3 == 0:  # as in a process that has not loaded the kernels
        monkeypatch.setattr(type(NUMPY), "loaded", False)

    with hc.options(delegate=seed % 3 == 0):
        same_bits(joined(shards(*(as_saved(rng, piece) for piece in pieces)), rules=[rule]), expected)
        np.save("whole.npy", as_saved(rng, expected))
        plan = hc.files.split(
            "whole.npy", "p{}.npy", sizes=[piece.shape[dim] for piece in pieces], rules=rule
        )
    for path, piece in zip(plan.outputs, pieces, strict=True):
        same_bits(np.load(path), piece)


@pytest.mark.parametrize("orders", ["CC", "FF", "CF"])
@pytest.mark.parametrize("dim", [0, 1])
def test_output_is_the_file_that_numpy_would_save(shards, orders, dim):
    arrays = [np.array(dense(np.random.default_rng(0), NumPy, (700, 900)), order=order) for order in orders]
    np.save("expected.npy", np.concatenate(arrays, dim))
    hc.files.cat(shards(*arrays), "out.npy", axis=dim)
    assert Path("out.npy").read_bytes() == Path("expected.npy").read_bytes()


def test_inner_axis_runs_on_the_kernels(shards, kernels_only):
    a, b = np.arange(4000, dtype="f4").reshape(-1, 4), np.ones((1000, 3), "f4")
    assert_same(joined(shards(a, b), 1, dtype="float16"), np.concatenate([a, b], 1, dtype="f2"))
    hc.files.split("out.npy", "p{}.npy", sizes=[4, 3], dim=1)
    assert_same(np.load("p1.npy"), b.astype("f2"))


def test_sections_of_a_fused_weight(shards):
    names = shards([1, 2, 10, 20], [3, 4, 30, 40])
    assert joined(names, rules=["*=0:2,1,1"]).tolist() == [1, 2, 3, 4, 10, 30, 20, 40]
    assert joined(names, rules={"*": "0:4096,2048,2048"}).tolist() == [1, 2, 3, 4, 10, 30, 20, 40]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_header_version(version):
    name = "温度" if version == (3, 0) else "größe"
    array = np.array([(1, 2.5), (3, 4.5)], [(name, ">i2"), ("x", "<f4")])
    with open("a.npy", "wb") as file:
        npy_format.write_array(file, array, version)
    result = joined(["a.npy", "a.npy"])
    assert result.dtype.names == (name, "x")
    assert result.tolist() == array.tolist() * 2


def test_header_from_python_2():
    header = b"{'descr': '<i2', 'fortran_order': False, 'shape': (2L,), }".ljust(69) + b"\n"
    Path("a.npy").write_bytes(b"\x93NUMPY\x01\x00" + bytes([len(header), 0]) + header + b"\x01\0\x02\0")
    with warnings.catch_warnings(action="error"):
        assert joined(["a.npy"]).tolist() == [1, 2]


@pytest.mark.parametrize(
    "arrays",
    [
        (np.array([["a"], ["bc"]]), np.array([["long"], ["é"]], ">U4")),
        (np.array([[b"xyz"]]), np.array([[b"q"]])),
        (np.array([["2020-01-01"]], "M8[D]"), np.array([["NaT"]], ">M8[D]")),
        (np.array([[True], [False]]),) * 2,
        (np.array([[1.5]], np.longdouble), np.array([[2.5]], np.dtype(np.longdouble).newbyteorder())),
    ],
)
def test_other_dtypes(shards, arrays):
    np.testing.assert_array_equal(joined(shards(*arrays), 1), np.concatenate(arrays, 1), strict=True)


def test_empty_shards_have_no_say_in_the_dtype(shards):
    rows = np.ones((2, 3), "f2")
    assert_same(joined(shards(np.array([]), rows, np.empty((0, 3), "i8"))), rows)
    assert_same(joined(shards(rows[:0], rows[:0]), 1), np.empty((0, 6), "f2"))


def test_bfloat16_joins_as_it_is_and_casts_once_named(shards):
    values = np.array([1.5, -2, 3], "bfloat16")
    names = shards(values[:1], values[1:])
    assert_same(joined(names).view("bfloat16"), values)
    with pytest.raises(ValueError, match=r"s0\.npy has dtype V2.*source_dtype='bfloat16'"):
        joined(names, dtype="float32")
    with pytest.raises(ValueError, match="not the size of float8_e4m3fn"):
        joined(names, dtype="float32", source_dtype="float8_e4m3fn")
    assert joined(names, dtype=np.float32, source_dtype="bfloat16").tolist() == [1.5, -2, 3]


@pytest.mark.parametrize("layout", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_float8_as_numpy_saves_it(shards, layout):
    values = np.array([0.5, 2, 4], dtype := f"float8_{layout}")
    names = shards(values[:1], values[1:])
    assert joined(names, dtype="float16", source_dtype=dtype).tolist() == [0.5, 2, 4]
    assert_same(joined(names).view(dtype), values)


@pytest.mark.parametrize(("source", "target"), list(product(FLOATS, FLOATS)))
def test_casts_round_as_numpy_does(shards, any_path, source, target):
    values = np.append(np.random.default_rng(0).normal(0, 100, 996), [np.inf, -np.inf, np.nan, -0.0])
    array = values.astype(source).reshape(-1, 4)
    result = joined(shards(array, array), 1, dtype=target, source_dtype="bfloat16").view(target)
    assert_same(result, np.concatenate([array, array], 1).astype(target), any_nan=True)
    hc.files.split("s0.npy", "p{}.npy", parts=2, dim=1, dtype=target, source_dtype="bfloat16")
    same_bits(np.load("p1.npy").view(target)[:-1], array[:-1, 2:].astype(target))


def test_dtype_unites_different_floats(shards):
    names = shards(np.array([1, 2, 3], "f2"), np.array([4], ">f8"), np.array([5], "f4"))
    with pytest.raises(ValueError, match=r"s1\.npy has dtype float64, but float16 is needed.*dtype="):
        joined(names)
    assert_same(joined(names, dtype="float32"), np.arange(1, 6, dtype="f4"))


@pytest.mark.parametrize(
    ("source", "value", "target"),
    [
        ("float32", 65520, "float16"),
        ("float32", -3.4e38, "bfloat16"),
        ("bfloat16", -1e5, "float16"),
        ("float64", 1e39, "float32"),
    ],
)
def test_overflow_is_an_error_naming_the_first_file(shards, tile_bytes, any_path, source, value, target):
    tile_bytes(64)
    fine, bad = np.array([65519 if source == "float32" else 1, np.inf] * 50, source), np.ones(100, source)
    bad[77] = value
    names = shards(fine, bad, bad)
    with pytest.raises(OverflowError, match=rf"s1\.npy holds .* infinite in {target}"):
        joined(names, dtype=target, source_dtype="bfloat16")
    assert sorted(os.listdir()) == names


def test_parts_and_sizes(shards):
    (name,) = shards(np.arange(7))

    def lengths(**options):
        plan = hc.files.split(name, "p{}.npy", force=True, **options)
        return [len(np.load(path)) for path in plan.outputs]

    assert lengths(sizes=3) == [3, 3, 1]
    assert lengths(sizes=np.array([0, 5, 2])) == [0, 5, 2]
    assert lengths(parts=4) == [2, 2, 2, 1]
    assert lengths(parts=9) == [1] * 7 + [0, 0]
    with pytest.warns(UserWarning, match=r"p2\.npy fits the pattern but is not one of these 2 parts"):
        lengths(parts=2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "either parts= or sizes="),
        ({"parts": 2, "sizes": 2}, ValueError, "either parts= or sizes="),
        ({"parts": 0}, hc.ShapeError, "must be positive"),
        ({"sizes": [3, 3]}, hc.ShapeError, r"s0\.npy: the sizes add up to 6"),
        ({"parts": 2, "dim": 1}, hc.AxisError, r"dim 1 is out of range for s0\.npy"),
        ({"parts": 2, "rules": "*=0:2,1"}, hc.ShapeError, "size 8 .* multiple of 3"),
        ({"sizes": [3, 5], "rules": "*=0:1,1"}, hc.ShapeError, r"part 0 of s0\.npy has size 3"),
        ({"parts": 2, "dtype": "float16"}, ValueError, "int64, but dtype= casts floating values only"),
        ({"parts": 2, "dtype": "int8"}, ValueError, "dtype= must be one of float16"),
    ],
)
def test_bad_splits(shards, options, error, message):
    (name,) = shards(np.arange(8))
    with pytest.raises(error, match=message):
        hc.files.split(name, "p{}.npy", **options)
    assert os.listdir() == [name]


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (np.ones((2, 4)), hc.ShapeError, r"s1\.npy has size 4 in dim 1, but size 3 .* s0\.npy is \(2, 3\)"),
        (np.ones(3), hc.ShapeError, r"s1\.npy has rank 1"),
        (np.float64(1), hc.ShapeError, r"s1\.npy has rank 0"),
        (np.ones((2, 3), "i8"), ValueError, r"s1\.npy has dtype int64"),
        (np.array([{}, 1], object), ValueError, r"s1\.npy .* pickled"),
    ],
)
def test_mismatched_shards(shards, second, error, message):
    names = shards(np.ones((2, 3)), second)
    with pytest.raises(error, match=message):
        joined(names)
    assert sorted(os.listdir()) == names


def test_damaged_files_are_refused_by_name(shards):
    names = shards(np.ones((2, 3)), np.ones((2, 3)))
    good = Path(names[1]).read_bytes()
    edits = [(b"(2, 3)", b"(-2,-3)"), (b"(2, 3)", b"(2, 3 "), (b"<f8", b"<x8"), (b"\x01\x00", b"\x09\x00")]
    damaged = [good[:length] for length in range(len(good))] + [good.replace(*edit, 1) for edit in edits]
    for content in (*damaged, good + good, b"PK\x03\x04" + good):
        Path(names[1]).write_bytes(content)
        with pytest.raises(ValueError, match=r"^s1\.npy "):
            joined(names)
    assert sorted(os.listdir()) == names
