"""The order of inputs, the pattern of outputs, and awkward names."""

import os
from pathlib import Path

import numpy as np
import pytest

import halfcat as hc


def join(stems, **options):
    """The stems in the order in which their files were joined."""
    stems = stems.split()
    for stem in stems:
        np.save(f"{stem}.npy", [stem])
    hc.files.cat([f"{stem}.npy" for stem in stems], "out.npy", force=True, **options)
    return " ".join(np.load("out.npy"))


@pytest.mark.parametrize(
    "stems",
    [
        "s1 s10 s2",
        "s10 s1 s2",
        "s10 s9",
        "train1 train10 train2 test1",
        "1-in-12 10-in-12 2-in-12",
        "10b 1a 2c",
    ],
)
def test_the_order_of_a_shell_is_refused(stems):
    with pytest.raises(ValueError, match=r"ambiguous.*order='natural'.*order='given'"):
        join(stems)
    assert join(stems, order="given") == stems


@pytest.mark.parametrize("stems", ["s1 s2 s10", "s01 s02 s10", "s2 s1", "s2 s10 s1", "b a", "a2 b1", "s1 s1"])
def test_other_orders_are_kept(stems):
    assert join(stems) == stems


def test_natural_order():
    assert join("a1-10 a1-2 a10-1 a2-1", order="natural") == "a1-2 a1-10 a2-1 a10-1"
    with pytest.raises(ValueError, match="natural or given"):
        join("a", order="sorted")


@pytest.mark.parametrize(
    ("stems", "missing"),
    [
        ("m-00001-of-00003 m-00003-of-00003", "m-00002-of-00003"),
        ("m-00001-of-00002", "m-00002-of-00002"),
        ("m-00002-of-00002.fp16", "m-00001-of-00002.fp16"),
        ("t-00-of-03 t-01-of-03", "t-02-of-03"),
        ("a_1_of_2 a_2_of_2 b_2_of_2", "b_1_of_2"),
        ("tp0/m-1-of-2 tp0/m-2-of-2 tp1/m-1-of-2", "m-2-of-2"),
        ("m-1-of-2 m-2-of-2", None),
        ("m-0-of-2 m-1-of-2", None),
        ("m-0-of-2 m-1-of-2 m-2-of-2", None),
        ("tp0/m-1-of-2 tp1/m-2-of-2", None),
    ],
)
def test_a_series_must_be_complete(stems, missing):
    for name in ("tp0", "tp1"):
        Path(name).mkdir()
    assert join(stems, allow_missing=bool(missing)) == stems
    if missing:
        with pytest.raises(ValueError, match=rf"^{missing}\.npy is missing.*allow_missing=True"):
            join(stems, order="given")
        names = [f"{stem}.npy" for stem in stems.split()]
        with pytest.raises(ValueError, match="is missing"):
            hc.files.open(names)
        assert len(hc.files.open(names[0])) == 1


def test_awkward_names(shards):
    folder = Path("my [v1] {data}")
    folder.mkdir()
    whole = Path(*shards(np.arange(4))).rename(folder / "Ü $x *.NPY")
    plan = hc.files.split(whole, folder / "part [{:03d}].Npy", parts=2)
    assert [path.name for path in plan.outputs] == ["part [000].Npy", "part [001].Npy"]
    longest = folder / ("x" * 251 + ".npy")
    hc.files.cat(iter(plan.outputs), longest)
    assert longest.read_bytes() == whole.read_bytes()


def test_unusable_names(shards):
    names = shards([1], [2])
    Path("a.npz").touch()
    Path("folder.npy").mkdir()
    os.mkfifo("pipe.npy")
    for inputs, output, error, message in [
        (["a.npz"], "o.npy", ValueError, r"a\.npz is not a \.npy or \.safetensors file"),
        ([*names, "a.npz"], "o.npy", ValueError, r"a\.npz must be a \.npy file"),
        (names, "o.safetensors", ValueError, r"o\.safetensors must be a \.npy file"),
        (["folder.npy"], "o.npy", ValueError, r"holds no \.safetensors or \.npy files"),
        (["pipe.npy"], "o.npy", ValueError, "not a regular file"),
        (names, "folder.npy", FileExistsError, "not a regular file"),
        (["gone.npy"], "o.npy", FileNotFoundError, r"gone\.npy"),
        (names, "gone/o.npy", FileNotFoundError, "no folder gone"),
        (names[0], "o.npy", TypeError, "sequence of paths"),
        ([], "o.npy", hc.ShapeError, "no inputs"),
    ]:
        with pytest.raises(error, match=message):
            hc.files.cat(inputs, output, force=True)
    with pytest.raises(ValueError, match=r"needs \{\}"):
        hc.files.split(names[0], "part.npy", parts=1)
