"""Joins and splits of .safetensors files, read back by the safetensors library."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from support import run_python

import halfcat as hc

RULES = ["*.qkv=0:2,1,1", "*.out=-1", "*norm=same", "step=same", "embed=0"]
OUT = "out.safetensors"


def saved(*checkpoints, metadata=None):
    names = [f"r{i}.safetensors" for i in range(len(checkpoints))]
    for i, (name, tensors) in enumerate(zip(names, checkpoints, strict=True)):
        save_file(tensors, name, metadata[i] if metadata else None)
    return names


def assert_holds(name, expected):
    def facts(tensors):
        return {k: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).tolist()) for k, t in tensors.items()}

    assert facts(load_file(name)) == facts({key: tensor.contiguous() for key, tensor in expected.items()})


@pytest.fixture
def model():
    torch.manual_seed(0)
    return {
        "h.0.qkv": torch.randn(24, 5).bfloat16(),
        "h.0.out": torch.randn(5, 9).half(),
        "h.0.norm": torch.tensor([1.0, float("nan"), -0.0]),
        "step": torch.tensor(7),
        "embed": torch.randint(0, 2, (7, 3)).bool(),
    }


def test_split_gives_each_rank_its_part_and_cat_restores_the_file(model, tile_bytes):
    tile_bytes(32)
    (name,) = saved(model, metadata=[{"format": "pt"}])
    plan = hc.files.split(name, "tp{}.safetensors", parts=3, rules=RULES)
    for rank, path in enumerate(plan.outputs):
        expected = model | {
            "h.0.qkv": torch.cat([part.chunk(3)[rank] for part in model["h.0.qkv"].split([12, 6, 6])]),
            "h.0.out": model["h.0.out"].chunk(3, 1)[rank],
            "embed": model["embed"].tensor_split(3)[rank],
        }
        assert_holds(path, expected)
    hc.files.cat(plan.outputs, OUT, rules=RULES)
    assert_holds(OUT, model)
    with safe_open(OUT, "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_keys_without_a_rule_go_to_one_part_and_come_back(model):
    with pytest.warns(UserWarning, match=r"no rule go to tp0\.safetensors only: .*'step'"):
        plan = hc.files.split(*saved(model), "tp{}.safetensors", parts=2, rules={"embed": 0})
    assert list(load_file("tp1.safetensors")) == ["embed"]
    hc.files.cat(plan.outputs, OUT, rules={"embed": 0})
    assert_holds(OUT, model)


@pytest.mark.parametrize(
    "dtype",
    [
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
        *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "float4_e2m1fn_x2"),
        *(f"float8_{layout}" for layout in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")),
    ],
)
def test_every_dtype(dtype):
    raw = torch.randint(0, 2 if dtype == "bool" else 256, (3, 32), dtype=torch.uint8)
    halves = [{"w": half.contiguous().view(getattr(torch, dtype))} for half in raw.chunk(2, 1)]
    hc.files.cat(saved(*halves), OUT, 1)
    (expected,) = saved({"w": raw.view(getattr(torch, dtype))})
    assert Path(OUT).read_bytes() == Path(expected).read_bytes()


def test_first_rule_wins_and_dim_comes_last():
    ones = torch.ones(1, 2)
    shard = {"a.x": ones, "b.x": ones + 1, "c[0]": ones + 2, "d": ones + 3}
    hc.files.cat(saved(shard, shard), OUT, 0, rules=["a.*=same", "*.x=1", "c[0]=same"])
    shapes = {key: tensor.shape for key, tensor in load_file(OUT).items()}
    assert shapes == {"a.x": (1, 2), "b.x": (1, 4), "c[0]": (1, 2), "d": (2, 2)}


def test_lone_keys_and_metadata_are_carried_over():
    shards = [
        {"w": torch.ones(1), "ü": torch.tensor(2.0)},
        {},
        {"w": torch.zeros(2), "none": torch.ones(0, 3)},
    ]
    names = saved(*shards, metadata=[{"rank": "0", "a": "é"}, {"b": "[x]"}, {"rank": "2"}])
    with pytest.warns(UserWarning, match="differ in metadata 'rank'"):
        hc.files.cat(names, OUT, 0)
    assert_holds(OUT, shards[0] | shards[2] | {"w": torch.tensor([1.0, 0, 0])})
    with safe_open(OUT, "pt") as file:
        assert file.metadata() == {"rank": "0", "a": "é", "b": "[x]"}


def test_shared_keys_without_a_rule_are_listed(model):
    with pytest.raises(ValueError, match=r"no rule") as caught:
        hc.files.cat(saved(model, model), OUT, rules=["h.*=0"])
    assert all((repr(key) in str(caught.value)) == (key in ("step", "embed")) for key in model)
    layers = {f"h.{i}.{kind}": torch.ones(1) for i in range(40) for kind in ("bias", "weight")}
    with pytest.raises(ValueError, match=r"files: 'h\.\*\.bias', 'h\.\*\.weight';"):
        hc.files.cat(saved(layers, layers), OUT)
    with pytest.raises(ValueError, match="no rule says how to cut any key"):
        hc.files.split("r0.safetensors", "p{}.safetensors", parts=2)


def test_a_mistyped_rule_is_reported():
    names = saved({"qkv": torch.ones(3)}, {"qkv": torch.ones(3)})
    with pytest.warns(UserWarning, match="'qvk=0:1,1,1' is the first match for no tensor"):
        hc.files.cat(names, OUT, 0, rules=["qvk=0:1,1,1"])


@pytest.mark.parametrize("rule", ["w", "w=", "=0", "w=first", "w=0:", "w=0:1,0", "w=0:1,-1", "w=same:1"])
def test_malformed_rules(rule):
    with pytest.raises(ValueError, match="is not GLOB=HOW"):
        hc.files.cat(saved({"w": torch.ones(1)}), OUT, rules=[rule])


@pytest.mark.parametrize(
    ("last", "rule", "message"),
    [
        (torch.tensor([0.0] * 99 + [-0.0]), "same", "differs from that in r0.safetensors"),
        (torch.zeros(100).int(), "same", r"is int32 \(100,\), but its rule says"),
        (torch.zeros(4, 25), "same", r"is float32 \(4, 25\), but its rule says"),
        (torch.zeros(4, 25), "0", "has rank 2"),
        (torch.zeros(4).half(), "0", "has dtype float16"),
        (torch.zeros(6), "0:2,1,1", "has size 6 in dim 0, .* multiple of 4"),
    ],
)
def test_mismatches_name_the_key_and_the_file(tile_bytes, last, rule, message):
    tile_bytes(64)
    names = saved({"w": torch.zeros(100)}, {"w": torch.zeros(100)}, {"w": last})
    with pytest.raises(ValueError, match=f"^'w' in r2.safetensors {message}"):
        hc.files.cat(names, OUT, rules={"w": rule})
    assert sorted(os.listdir()) == names


def test_dtype_casts_floating_tensors_only(model):
    model["h.0.norm"], model["scale"] = torch.tensor([1e-3, 3.0]), torch.tensor([0.5]).to(torch.float8_e4m3fn)
    hc.files.cat(saved(model), OUT, dtype=torch.float16)
    assert_holds(OUT, {key: t.half() if t.is_floating_point() else t for key, t in model.items()})
    with pytest.raises(OverflowError, match=r"'mask' in r0\.safetensors holds -1e\+09"):
        hc.files.cat(saved({"mask": torch.tensor([0, -1e9])}), "other.safetensors", dtype="float16")


def test_keep_exempts_keys_from_the_cast(model):
    with pytest.warns(UserWarning, match=r"keep=\['typo'\] matches no tensor"):
        hc.files.convert(*saved(model), OUT, dtype="float64", keep=["*norm", "*.qkv", "typo"])
    assert_holds(OUT, model | {"h.0.out": model["h.0.out"].double()})


@pytest.mark.parametrize(
    "layer",
    [
        "weight:float8_e4m3fn weight_scale input_scale",
        "weight:float8_e4m3fn weight_scale_inv",
        "weight:float8_e5m2 alpha",
        "weight:uint8 weight_scale:float8_e4m3fn weight_scale_2",
        "weight:uint8 weight.absmax weight.quant_map weight.nested_absmax",
        "weight:float16 weight.absmax",
        "weight:int8 SCB",
        "weight:uint32 scales biases",
        "qweight:int32 qzeros:int32 scales",
        "weight._data:int8 weight._scale weight._shift input_quantizer._amax",
        "up_proj:float8_e4m3fn up_proj_scale",
        "blocks:uint8 exponents:float8_e8m0fnu",
        "k_scale v_scale",
    ],
)
def test_quantised_weights_and_their_scales_are_not_cast(layer):
    values = torch.tensor([0.0123456, 2])
    named = (f"{entry}:float32".split(":") for entry in layer.split())
    kept = {f"h.0.fc.{leaf}": values.clone().to(getattr(torch, dtype)) for leaf, dtype, *_ in named}
    cast = {
        key: values.clone() for key in ("h.0.fc.bias", "h.0.norm.weight", "h.0.norm.scale", "logit_scale")
    }
    expected = kept | {key: tensor.bfloat16() for key, tensor in cast.items()}
    files = saved(*({key: tensor} for key, tensor in (kept | cast).items()))
    hc.files.cat(files, OUT, dtype="bfloat16")
    assert_holds(OUT, expected)
    hc.files.split(OUT, "p{}.safetensors", parts=1, dim=0, dtype="float64")
    assert_holds("p0.safetensors", kept | {key: expected[key].double() for key in cast})


def test_float8_is_not_cast_if_its_scale_may_be_in_another_shard():
    weight = {"fc.weight": torch.ones(2).to(torch.float8_e4m3fn)}
    save_file(weight, name := "model-00001-of-00002.safetensors")
    hc.files.convert(name, OUT, dtype="float16", allow_missing=True)
    assert_holds(OUT, weight)


def test_a_header_that_could_not_be_loaded_is_not_written():
    names = saved({"a": torch.ones(1)}, {}, metadata=[{key: "x" * 50_000_000} for key in "ab"])
    with pytest.raises(ValueError, match=r"header of out\.safetensors.* no more than 100,000,000"):
        hc.files.cat(names, OUT)
    assert sorted(os.listdir()) == names
    for name in names:
        os.remove(name)


def write_header(name, header, nbytes):
    with open(name, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + nbytes)


def test_a_file_larger_than_the_address_space():
    entry = {"dtype": "U8", "shape": [2**36], "data_offsets": [0, 2**36]}
    write_header("big.safetensors", json.dumps({"w": entry}).encode(), 2**36)
    code = """
        import resource, halfcat as hc
        resource.setrlimit(resource.RLIMIT_AS, (2**35, 2**35))
        print(hc.files.split("big.safetensors", "p{}.safetensors", parts=2, dim=0, dry_run=True).nbytes)
    """
    assert int(run_python(code)) > 2**36


def test_headers_are_refused_as_the_library_refuses_them(damaged_json):
    header = {
        "__metadata__": {"a": "b"},
        "x": {"dtype": "F16", "shape": [2, 3], "data_offsets": [4, 16]},
        "none": {"dtype": "U8", "shape": [0, 5], "data_offsets": [4, 4]},
        "y": {"dtype": "I32", "shape": [], "data_offsets": [0, 4]},
    }
    for text in damaged_json(np.random.default_rng(0), header, 600):
        write_header("in.safetensors", text, 16)
        try:
            with safe_open("in.safetensors", "np") as file:
                expected = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except SafetensorError:
            with pytest.raises(ValueError, match=r"^in\.safetensors is truncated or is not"):
                hc.files.open("in.safetensors")
        else:
            assert {key: array.shape for key, array in hc.files.open("in.safetensors").items()} == expected


@pytest.mark.parametrize("dim", [0, 1])
def test_many_small_tensors_among_large_ones(tile_bytes, any_path, dim):
    tile_bytes(2000)
    torch.manual_seed(0)
    dtypes = [torch.float32, torch.bfloat16, torch.int8]
    shapes = torch.randint(0, 12, (60, 2)).tolist()
    shards = [
        {f"t{i}": (9 * torch.randn(s)).to(dtypes[i % 3]) for i, s in enumerate(shapes)} for _ in range(3)
    ]
    whole = {key: torch.cat([shard[key] for shard in shards], dim) for key in shards[0]}
    hc.files.cat(saved(*shards), OUT, dim, dtype="float16")
    assert_holds(OUT, {key: t.half() if t.is_floating_point() else t for key, t in whole.items()})
    for path, shard in zip(
        hc.files.split(*saved(whole), "p{}.safetensors", parts=3, dim=dim).outputs, shards, strict=True
    ):
        assert_holds(path, shard)


def test_one_length_must_give_every_tensor_as_many_parts():
    (name,) = saved({"a": torch.ones(4), "b": torch.ones(6)})
    with pytest.raises(hc.ShapeError, match="2 for 'a', 3 for 'b'"):
        hc.files.split(name, "p{}.safetensors", sizes=2, dim=0)


def test_damaged_files_are_refused_by_name(model):
    names = saved(model, model)
    good = Path(names[1]).read_bytes()
    for content in (b"", good[:5], good[:50], good[:-1], good + b"x", good.replace(b"[24,5]", b"[25,5]")):
        Path(names[1]).write_bytes(content)
        with pytest.raises(ValueError, match=r"^r1\.safetensors is truncated or is not"):
            hc.files.cat(names, OUT, rules=RULES)
    assert sorted(os.listdir()) == names
