"""Model folders as inputs and as outputs."""

import errno
import json
import os
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import assert_same

import halfcat as hc

INDEX = "model.safetensors.index.json"
WEIGHTS = {f"h.{i}.w": np.full((10, 10), i / 3, "f4") for i in range(4)} | {"norm": np.ones(2, "f4")}
CONFIG = {"model_type": "toy", "torch_dtype": "float32"}


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))


def snapshot(folder="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def assert_weights(got, dtype="f4"):
    assert got.keys() == WEIGHTS.keys()
    for key, array in WEIGHTS.items():
        assert_same(got[key], array.astype(dtype))


def make_model(stem="model", index=None):
    write("m/config.json", CONFIG)
    write("m/tokenizer.json", "tokens")
    weight_map = {key: f"{stem}-0000{1 + i // 3}-of-00002.safetensors" for i, key in enumerate(WEIGHTS)}
    for name in set(weight_map.values()):
        save_file({key: WEIGHTS[key] for key in WEIGHTS if weight_map[key] == name}, f"m/{name}")
    content = {"metadata": {"total_size": 1608, "total_parameters": 402}, "weight_map": weight_map}
    write(f"m/{index or f'{stem}.safetensors.index.json'}", content)
    return content


@pytest.fixture
def index():
    return make_model()


@pytest.mark.parametrize("source", ["m", "m/", f"m/{INDEX}"])
def test_every_call_takes_a_folder_or_its_index(index, source):
    hc.files.cat([source], "cat.safetensors")
    assert_weights(load_file("cat.safetensors"))
    hc.files.convert(source, "half.safetensors", dtype="float16")
    assert_weights(load_file("half.safetensors"), "f2")
    plan = hc.files.split(source, "tp{}.safetensors", parts=2, rules={"*.w": 1, "norm": "same"})
    assert_same(load_file(plan.outputs[1])["h.3.w"], WEIGHTS["h.3.w"][:, 5:].copy())


def test_each_rank_may_be_a_folder(index):
    hc.files.cat(["m", "m"], "out", rules={"*.w": 0, "norm": "same"})
    assert load_file("out/model.safetensors")["h.1.w"].shape == (20, 10)


def test_the_folder_that_is_written(index):
    write("m/1_Pooling/config.json", "pooling")
    write("m/empty.txt", "")
    for stale in ("pytorch_model.bin", "pytorch_model.bin.index.json", "onnx/model.onnx", ".cache/x"):
        write(f"m/{stale}", "stale")
    plan = hc.files.convert("m", "out-1.5b", dtype="float16", keep=["norm"], max_shard_size="0.4KB")
    names = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
    carried = ["1_Pooling/config.json", "empty.txt", "tokenizer.json"]
    files = {name.removeprefix("out-1.5b/"): data for name, data in snapshot("out-1.5b").items()}
    assert files.keys() == {*names, *carried, INDEX, "config.json", "1_Pooling"}
    assert all(files[name] == Path("m", name).read_bytes() for name in carried)
    assert plan.nbytes == sum(len(data or b"") for data in files.values())
    assert json.loads(files["config.json"]) == CONFIG | {"torch_dtype": "float16"}
    assert json.loads(files[INDEX]) == {
        "metadata": {"total_size": 808, "total_parameters": 402},
        "weight_map": {key: names[i // 2] for i, key in enumerate(WEIGHTS)},
    }
    for i, (key, array) in enumerate(WEIGHTS.items()):
        with safe_open(f"out-1.5b/{names[i // 2]}", "np") as file:
            assert file.metadata() == {"format": "pt"}
            assert_same(file.get_tensor(key), array if key == "norm" else array.astype("f2"))
    assert sorted(os.listdir()) == ["m", "out-1.5b"]


def test_what_may_be_missed_is_reported(index):
    write("m/2_Dense/model.safetensors", "")
    write("m/speakers.pt", "")
    write("m/corpus.txt", "")
    os.symlink("gone", "m/latest")
    os.truncate("m/corpus.txt", 10**9)
    with pytest.warns(
        UserWarning, match=r"left behind: '2_Dense/', 'corpus\.txt', 'latest', 'speakers\.pt'$"
    ):
        hc.files.convert("m", "m/half")
    assert sorted(os.listdir("m/half")) == ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.mark.parametrize(
    ("size", "files"), [(1, 5), (400, 5), (8e2, 3), ("800", 3), ("1 kb", 2), ("1.6KB", 2), ("1.6KiB", 1)]
)
def test_shard_sizes(index, size, files):
    hc.files.convert("m", "out", max_shard_size=size)
    assert len(list(Path("out").glob("*.safetensors"))) == files
    assert Path("out", INDEX).exists() == (files > 1)
    assert_weights({key: rows[:] for key, rows in hc.files.open("out").items()})


def test_unusable_outputs(index):
    write("file", "")
    before = snapshot()
    for output, options, error, message in [
        ("out", {"max_shard_size": "5 gigs"}, ValueError, "max_shard_size= must be a size"),
        ("out", {"max_shard_size": 0}, ValueError, "max_shard_size= must be a size"),
        ("out.safetensors", {"max_shard_size": "1GB"}, ValueError, "is for a folder"),
        ("out.bin", {}, ValueError, r"must be a \.safetensors file"),
        ("gone/out", {}, FileNotFoundError, "there is no folder"),
        ("file", {}, FileExistsError, "is not a folder"),
        ("m", {}, ValueError, "is also an input"),
    ]:
        with pytest.raises(error, match=message):
            hc.files.convert("m", output, force=True, **options)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"model_type": "a"}, {"model_type": "a", "dtype": "float16"}),
        ({"model_type": "a", "torch_dtype": None}, {"model_type": "a", "torch_dtype": "float16"}),
        ({"_class_name": "UNet"}, {"_class_name": "UNet"}),
        ({"dtype": {"vision": "float32"}}, {"dtype": {"vision": "float16"}}),
        (
            {
                "text": {"dtype": "bfloat16"},
                "words": {"dtype": 7},
                "quantization_config": {"dtype": "float32"},
            },
            {
                "text": {"dtype": "float16"},
                "words": {"dtype": 7},
                "quantization_config": {"dtype": "float32"},
            },
        ),
    ],
)
def test_the_dtype_of_the_config(index, before, after):
    write("m/config.json", before)
    hc.files.convert("m", "out", dtype="float16")
    assert json.loads(Path("out/config.json").read_text()) == after


@pytest.mark.parametrize("variant", ["index", "index.fp16", "fp16.index"])
def test_the_names_of_diffusers(variant):
    make_model("diffusion_pytorch_model", f"diffusion_pytorch_model.safetensors.{variant}.json")
    hc.files.convert("m", "out")
    assert_weights(load_file("out/diffusion_pytorch_model.safetensors"))
    with pytest.raises(ValueError, match="give one of its folders 'm', 'out'"):
        hc.files.convert(".", "pipeline")


def test_a_folder_without_an_index(index):
    os.remove(f"m/{INDEX}")
    hc.files.convert("m", "out")
    assert_weights(load_file("out/model.safetensors"))
    os.rename("m/model-00002-of-00002.safetensors", "m/other.safetensors")
    with pytest.raises(ValueError, match=r"different sets of files.*'other\.safetensors'"):
        hc.files.convert("m", "again")
    os.remove("m/other.safetensors")
    with pytest.raises(ValueError, match=r"model-00002-of-00002\.safetensors is missing"):
        hc.files.split("m", "p{}.safetensors", parts=2, dim=0)


def test_the_links_of_the_hub_cache_are_read_and_their_targets_never_written(index):
    os.mkdir("blobs")
    for i, path in enumerate(list(Path("m").iterdir())):
        path.rename(f"blobs/{i}")
        path.symlink_to(f"../blobs/{i}")
    blobs = snapshot("blobs")
    hc.files.convert(f"m/{INDEX}", "out", dtype="float16")
    assert not any(path.is_symlink() for path in Path("out").iterdir())
    hc.files.convert("out", "m", force=True)
    assert_weights(load_file("m/model.safetensors"), "f2")
    assert snapshot("blobs") == blobs


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(index, encoding):
    for name, value in ((INDEX, index), ("config.json", CONFIG)):
        Path("m", name).write_text(json.dumps(value, indent=2), encoding, newline="\r\n")
    hc.files.convert("m", "out")
    assert_weights(load_file("out/model.safetensors"))
    assert json.loads(Path("out/config.json").read_text("utf-8")) == CONFIG


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"norm": "gone.safetensors"}, r"m/gone\.safetensors is missing"),
        ({"norm": "model-00001-of-00002.safetensors"}, "'norm' is not in m/model-00001-of"),
        ({"extra": "model-00001-of-00002.safetensors"}, "'extra' is not in m/model-00001-of"),
        ({"norm": "../o.safetensors"}, r"'\.\./o\.safetensors', which leads out of its folder"),
        ({"norm": "a/../../o.safetensors"}, "leads out of its folder"),
        ({"norm": "{folder}/o.safetensors"}, "leads out of its folder"),
        ({"norm": "o.safetensors"}, r"'norm' is in m/model-00002-of.* says that it is in m/o\.safetensors"),
        ({"norm": "tokenizer.json"}, r"'tokenizer\.json', which is not a \.safetensors file"),
    ],
)
def test_an_index_that_is_wrong(index, folder, entry, message):
    for name in ("o.safetensors", "m/o.safetensors"):
        save_file({"norm": WEIGHTS["norm"]}, name)
    entry = {key: name.format(folder=folder) for key, name in entry.items()}
    write(f"m/{INDEX}", {"weight_map": index["weight_map"] | entry})
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        hc.files.convert("m", "out")
    assert sorted(os.listdir()) == ["m", "o.safetensors"]


def test_a_key_that_the_index_leaves_out_is_kept(index):
    del index["weight_map"]["norm"]
    write(f"m/{INDEX}", index)
    with pytest.warns(UserWarning, match="does not list these keys, which are kept: 'norm'"):
        hc.files.convert("m", "out.safetensors")
    assert_weights(load_file("out.safetensors"))


@pytest.mark.parametrize("output", ["out", "out.safetensors"])
def test_a_shard_that_the_index_leaves_out_is_reported(index, output):
    for name in ("model-00003-of-00003.safetensors", "model.fp16-00001-of-00002.safetensors"):
        save_file({"extra": WEIGHTS["norm"]}, f"m/{name}")
    with pytest.warns(
        UserWarning, match=r"shards, which are not read: 'm/model-00003-of-00003.safetensors'$"
    ):
        hc.files.convert("m", output)
    assert hc.files.open(output).keys() == WEIGHTS.keys()


@pytest.mark.filterwarnings("ignore:.*does not list")
def test_a_damaged_index_gives_the_whole_model_or_a_clear_error(index, damaged_json):
    for content in damaged_json(np.random.default_rng(0), index, 300):
        Path("m", INDEX).write_bytes(content)
        try:
            hc.files.convert("m", "out.safetensors")
        except (ValueError, FileNotFoundError) as error:
            assert INDEX in str(error)
            assert os.listdir() == ["m"]
        else:
            assert_weights(load_file("out.safetensors"))
            os.remove("out.safetensors")


def test_force_replaces_the_checkpoint_and_nothing_else(index):
    write("out/.git/HEAD", "ref")
    hc.files.convert("m", "out", max_shard_size=400)
    for name in ("notes.txt", "lora.safetensors", "model.fp16.safetensors", "logs/model.safetensors"):
        write(f"out/{name}", "mine")
    before = snapshot("out")
    with pytest.raises(FileExistsError, match="out is not empty: add force=True"):
        hc.files.convert("m", "out")
    assert str(hc.files.convert("m", "out", force=True)).endswith(f"\nremove out/{INDEX}")
    after = snapshot("out")
    assert_weights(load_file("out/model.safetensors"))
    del after["out/model.safetensors"]
    assert after == {name: data for name, data in before.items() if "-of-" not in name and INDEX not in name}


@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_at_any_point_leaves_what_was_there(index, monkeypatch, exists):
    if exists:
        hc.files.convert("m", "out", max_shard_size=800)
    before, calls = snapshot(), count(1)

    def failing(real):
        def call(*arguments):
            if next(calls) == 0:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(*arguments)

        return call

    for name in ("pwritev", "rename", "replace"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for successes in count():
        calls = count(-successes)
        try:
            hc.files.convert("m", "out", dtype="float16", max_shard_size=500, force=True)
            break
        except OSError:
            assert snapshot() == before
    assert successes > 10
    assert_weights({key: rows[:] for key, rows in hc.files.open("out").items()}, "f2")


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "vision_model.bin", "text_model/model.bin"])
def test_another_model_in_the_folder_is_not_left_behind_in_silence(index, name):
    Path("m", name).parent.mkdir(exist_ok=True)
    Path("m", name).touch()
    with pytest.warns(UserWarning, match=f"left behind: '{name.partition('/')[0]}"):
        hc.files.convert("m", "out")
