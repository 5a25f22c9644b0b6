"""``hc.files.open``: mapped files give what ``cat`` on dim 0 would write."""

import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import assert_same, run_python

import halfcat as hc
from halfcat.sources import Shards

ROWS = np.arange(60_000, dtype="f4").reshape(-1, 3)


def test_npy_files_are_mapped_as_one_array(shards):
    names = shards(ROWS[:5], np.array([]), np.asfortranarray(ROWS[5:]), np.empty((0, 3), "i8"))
    rows = hc.files.open(names)
    assert isinstance(rows, Shards)
    assert_same(rows[:], ROWS)
    assert not any(array.flags.writeable for array in rows.arrays)
    np.load(names[0], mmap_mode="r+")[0, 0] = 7
    assert rows[0][0] == 7


def test_one_path_a_folder_and_no_rows(shards, folder):
    names = shards(*ROWS[:12, None])
    assert_same(hc.files.open(Path(names[3]))[:], ROWS[3:4])
    assert_same(hc.files.open(folder)[:], ROWS[:12])
    assert hc.files.open(shards(np.array([]), ROWS[:0])).shape == (0, 3)


def test_safetensors_files_give_a_dict():
    x = ROWS.astype(ml_dtypes.bfloat16)
    save_file({"x": x[:4], "y": np.arange(4), "step": np.array(9)}, "a.safetensors")
    save_file({"x": x[4:], "y": np.arange(4, len(x))}, "b.safetensors")
    fields = hc.files.open(["a.safetensors", "b.safetensors"])
    assert_same(fields["x"][:], x)
    assert_same(fields["y"][[5, 1]], np.array([5, 1]))
    assert_same(fields["step"], np.array(9))


def test_a_model_folder_and_its_index():
    save_file({"a": ROWS[:2]}, "one.safetensors")
    save_file({"b": ROWS[2:]}, "two.safetensors")
    save_file({"a": ROWS}, "unrelated.safetensors")
    index = Path("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}))
    for path in (".", index):
        assert {key: len(rows) for key, rows in hc.files.open(path).items()} == {"a": 2, "b": len(ROWS) - 2}


def test_raw_bytes_get_the_stated_dtype(shards):
    values = np.array([1.5, -2], ml_dtypes.bfloat16)
    assert_same(hc.files.open(shards(values), source_dtype="bfloat16")[:], values)


def test_the_checks_of_cat(shards):
    for second, error, message in [
        (ROWS[:, :2], hc.ShapeError, "has size 2 in dim 1"),
        (ROWS.astype("f2"), ValueError, "has dtype float16"),
        (ROWS.astype(">f4"), ValueError, "is stored as >f4"),
        (np.array([{}], object), ValueError, "cannot be read"),
    ]:
        with pytest.raises(error, match=rf"^s1\.npy {message}"):
            hc.files.open(shards(ROWS, second))
    names = sorted(shards(*ROWS[:11, None]))
    with pytest.raises(ValueError, match="ambiguous"):
        hc.files.open(names)
    assert_same(hc.files.open(names, order="natural")[:], ROWS[:11])


def test_a_pickle_names_the_files(shards):
    pickled = pickle.dumps(hc.files.open(shards(ROWS, ROWS)))
    assert len(pickled) < 2000
    assert_same(pickle.loads(pickled)[len(ROWS) :], ROWS)


def test_more_shards_than_descriptors(shards):
    shards(*ROWS[:300, None])
    code = """
        import resource, halfcat as hc
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        rows = hc.files.open(".")
        print(len(rows), rows.arrays[-1].tolist())
    """
    assert run_python(code).strip() == f"300 {ROWS[299:300].tolist()}"


def test_a_pickle_refuses_a_file_that_was_saved_again():
    np.save("rows.npy", np.ones((2, 3), np.float32))
    stored = pickle.dumps(hc.files.open("rows.npy"))
    np.save("rows.npy", np.ones((2, 3), np.float64))
    with pytest.raises(ValueError, match="replaced or resized"):
        pickle.loads(stored)
