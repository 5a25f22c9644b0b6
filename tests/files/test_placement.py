"""Rules with whole units, and shards that record their offsets, in bundles and in tiles."""

import json
import os
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import assert_same

import halfcat as hc

OUT = "out.safetensors"
GRID = np.arange(48, dtype="f4").reshape(6, 8)


@pytest.fixture(params=[16, 200, 1 << 20], autouse=True)
def any_tiles(request, tile_bytes):
    tile_bytes(request.param)


def save_ranks(*ranks, folder="ranks"):
    """Each rank is a dict of ``(offsets, array)``. The files are those of HuggingFaceStorageWriter."""
    os.makedirs(folder, exist_ok=True)
    names = [f"{folder}/shard-{i + 1:05}-model-00001-of-00001.safetensors" for i in range(len(ranks))]
    for name, rank in zip(names, ranks, strict=True):
        info = json.dumps({key: {"saved_offsets": offsets} for key, (offsets, _) in rank.items()})
        metadata = {"DCP_SHARDING_INFO": info, "DCP_VERSION": "1.0", "format": "pt"}
        save_file({key: np.array(array, order="C") for key, (_, array) in rank.items()}, name, metadata)
    return names


def part(*ranges, of=GRID):
    return [start for start, _ in ranges], of[tuple(slice(*ends) for ends in ranges)]


def random_parts(rng, whole):
    """A grid with uneven and empty parts, whose lines on the last axis differ from row to row."""

    def ranges(size):
        return list(pairwise([0, *sorted(rng.integers(0, size + 1, rng.integers(3)).tolist()), size]))

    rows = product(*map(ranges, whole.shape[:-1]))
    parts = [part(*row, last, of=whole) for row in rows for last in ranges(whole.shape[-1])]
    return [parts[i] for i in rng.permutation(len(parts))]


@pytest.mark.parametrize("seed", range(12))
def test_ranks_join_and_split_without_rules(seed):
    rng = np.random.default_rng(seed)
    whole = rng.normal(size=rng.integers(2, 9, 1 + seed % 3)).astype("f4")
    ranks = [{"w": piece} for piece in random_parts(rng, whole)]
    ranks += ranks[: seed % 2]
    ranks[-1] = ranks[-1] | {"step": ([], np.array(3))}
    dtype, dim = "float16" if seed % 4 else "float32", int(rng.integers(whole.ndim))
    hc.files.cat(save_ranks(*ranks), OUT, dtype=dtype)
    assert_same(load_file(OUT)["w"], whole.astype(dtype))
    assert_same(load_file(OUT)["step"], np.array(3))
    with safe_open(OUT, "np") as file:
        assert file.metadata() == {"format": "pt"}
    plan = hc.files.split("ranks", "p{}.safetensors", parts=2, rules={"w": dim, "step": "same"})
    for path, expected in zip(plan.outputs, np.array_split(whole, 2, dim), strict=True):
        assert_same(load_file(path)["w"], expected.copy())


def test_offsets_win_over_a_rule_and_rows_can_be_mapped():
    names = save_ranks({"w": part((4, 6), (0, 8))}, {"w": part((0, 4), (0, 8))})
    hc.files.cat(names, OUT, 1)
    assert_same(load_file(OUT)["w"], GRID)
    assert_same(hc.files.open("ranks")["w"][:], GRID)
    save_ranks({"w": part((0, 6), (0, 3))}, {"w": part((0, 6), (3, 8))})
    with pytest.raises(ValueError, match="'w' is sharded on dim 1"):
        hc.files.open("ranks")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([part((0, 2), (0, 8)), part((4, 6), (0, 8))], r"no input holds \[2:4\] of 'w'"),
        ([part((2, 6), (0, 8))], r"no input holds \[0:2\] of 'w'"),
        ([part((0, 3), (0, 8)), part((3, 6), (0, 4))], r"no input holds \[3:6, 4:8\] of 'w'"),
        ([part((0, 3), (0, 8)), part((6, 6), (0, 8))], r"no input holds \[3:6\] of 'w'"),
        ([part((0, 4), (0, 8)), ([3, 0], GRID[:3])], r"'w' in .*00002-model.* differs from that in"),
        ([part((0, 3), (0, 8)), ([3], GRID[0])], r"'w' in .*00002-model.* has rank 1"),
        ([part((0, 3), (0, 8)), ([3, 0], GRID[3:].astype("f2"))], "has dtype float16"),
        ([([0, -1], GRID)], r"gives 'w' the offsets \[0, -1\]"),
    ],
)
def test_gaps_and_disagreements_are_refused(parts, message):
    save_ranks(*({"w": piece} for piece in parts))
    with pytest.raises(ValueError, match=message):
        hc.files.convert("ranks", "out")
    assert os.listdir() == ["ranks"]


def test_a_rank_that_is_left_out_is_noticed():
    names = save_ranks({"w": part((0, 3), (0, 8))}, {"b": ([0], GRID[0])}, {"w": part((3, 6), (0, 8))})
    with pytest.raises(ValueError, match=r"shard-00003-.* is not an input"):
        hc.files.cat(names[:2], OUT)
    os.remove(names[1])
    with pytest.warns(UserWarning, match="there is no shard-00002 file"):
        hc.files.convert("ranks", OUT)


def test_damaged_offsets_give_the_whole_tensor_or_a_clear_error(damaged_json):
    rng = np.random.default_rng(0)
    names = save_ranks(
        *({"w": part(rows, columns)} for rows in ((0, 4), (4, 6)) for columns in ((0, 3), (3, 8)))
    )
    for info in damaged_json(rng, {"w": {"saved_offsets": [0, 3]}}, 100):
        metadata = {"DCP_SHARDING_INFO": info.decode(errors="replace")}
        save_file({"w": GRID[:4, 3:].copy()}, names[1], metadata)
        try:
            hc.files.convert("ranks", OUT)
        except ValueError as error:
            assert "'w'" in str(error) or names[1] in str(error)
            assert os.listdir() == ["ranks"]
        else:
            assert_same(load_file(OUT)["w"], GRID)
            os.remove(OUT)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("units", "heads"),
    [
        ("2", [[0], [0], [1], [1]]),
        ("4", [[0, 1], [2, 3]]),
        ("1", [[0], [0], [0]]),
        ("4,2,2", [[0, 4, 6], [1, 4, 6], [2, 5, 7], [3, 5, 7]]),
        ("4,2,2", [[0, 1, 4, 6], [2, 3, 5, 7]]),
    ],
)
def test_heads_are_repeated_and_never_cut(dim, units, heads):
    count = 1 + heads[-1][-1]
    by_head = np.arange(count * 15, dtype="f2").reshape(count, 3, 5)

    def weight(chosen):
        return np.moveaxis(np.concatenate(by_head[chosen]), 0, dim).copy()

    save_file({"kv": weight(list(range(count)))}, "in.safetensors")
    rules = {"kv": f"{dim}/{units}"}
    plan = hc.files.split("in.safetensors", "p{}.safetensors", parts=len(heads), rules=rules)
    for path, own in zip(plan.outputs, heads, strict=True):
        assert_same(load_file(path)["kv"], weight(own))
    hc.files.cat(plan.outputs, OUT, rules=rules)
    assert Path(OUT).read_bytes() == Path("in.safetensors").read_bytes()


def test_heads_of_shards_saved_by_ranks():
    save_ranks({"w": part((0, 2), (0, 4))}, {"w": part((0, 2), (4, 8))}, {"w": part((2, 6), (0, 8))})
    plan = hc.files.split("ranks", "p{}.safetensors", parts=4, rules={"w": "0/2"})
    for rank, path in enumerate(plan.outputs):
        assert_same(load_file(path)["w"], np.split(GRID, 2)[rank // 2])


def test_units_that_do_not_fit(shards):
    (name,) = shards(GRID)
    for options, message in [
        ({"parts": 2, "rules": "*=0/3"}, "has 3 units .* 2 parts can neither divide nor repeat"),
        ({"parts": 4, "rules": "*=0/4"}, "has size 6 in dim 0, .* multiple of 4"),
        ({"sizes": 3, "rules": "*=0/2"}, "give parts=, not sizes="),
    ]:
        with pytest.raises(ValueError, match=message):
            hc.files.split(name, "p{}.npy", **options)
    top, bottom = np.split(GRID, 2)
    for last, message in [
        (bottom + 1, r"s3\.npy differs from that in s2\.npy"),
        (bottom[:2], r"s3\.npy has size 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            hc.files.cat(shards(top, top, bottom, last), "out.npy", rules="*=0/2")
    assert not os.path.exists("out.npy")
