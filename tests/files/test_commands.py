"""The commands as a user runs them."""

import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file


def halfcat(line, stderr=subprocess.PIPE):
    command = [sys.executable, "-c", "from halfcat.cli import app; app()", *shlex.split(line)]
    environment = os.environ | {"TERM": "xterm"}
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=environment, timeout=60
    )


def test_split_then_cat_is_silent_and_exact(shards):
    shards(np.arange(24, dtype="f2").reshape(2, 12))
    for line in (
        "split s0.npy -o 'p {}.npy' --sizes 5,0,7 --dim -1",
        "cat 'p 0.npy' 'p 1.npy' 'p 2.npy' -o out.npy --axis 1",
    ):
        done = halfcat(line)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert Path("out.npy").read_bytes() == Path("s0.npy").read_bytes()


def test_convert_writes_a_folder():
    save_file({key: np.ones(300, "f4") for key in "abc"}, "in.safetensors")
    done = halfcat("convert in.safetensors -o out --dtype float16 --keep a --keep z --max-shard-size 1.2KB")
    assert (done.returncode, done.stderr) == (0, "halfcat: warning: --keep 'z' matches no tensor\n")
    shards = map(load_file, sorted(Path("out").glob("*.safetensors")))
    assert [[array.dtype for array in shard.values()] for shard in shards] == [["f4"], ["f2", "f2"]]


def test_dry_run_prints_the_plan_and_writes_nothing():
    for i in (1, 10, 2):
        save_file({"[red]w": np.full((1, 2), i, "f4"), "n": np.ones(2, "i1")}, f"s{i}.safetensors")
    line = (
        "cat s1.safetensors s10.safetensors s2.safetensors -o out.safetensors "
        "--rule n=same --rule typo=1 --dim 0 --dtype float16 --order natural"
    )
    done = halfcat(f"{line} --dry-run")
    assert not os.path.exists("out.safetensors")
    assert done.stderr == "halfcat: warning: the rule 'typo=1' is the first match for no tensor\n"
    assert halfcat(line).returncode == 0
    assert done.stdout.splitlines() == [
        *(f"read   s{i}.safetensors" for i in (1, 2, 10)),
        "  [red]w: dim 0: 3 x float32 (1, 2) -> float16 (3, 2)",
        "  n: same: 3 x int8 (2,) -> int8 (2,)",
        f"write  out.safetensors ({os.path.getsize('out.safetensors')} bytes)",
    ]
    assert load_file("out.safetensors")["[red]w"][:, 0].tolist() == [1, 2, 10]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cat s0.npy '[/b] gone.npy' -o o.npy", "[/b] gone.npy: No such file or directory"),
        ("cat s0.npy -o s1.npy", "s1.npy exists: add --force to replace it"),
        ("cat s0.npy s1.npy -o o.npy --dim 2", "dim 2 is out of range for s0.npy of rank 1"),
        ("cat s0.npy s1.npy -o o.npy --dtype float16", "s1.npy holds 1e+06, which would be infinite"),
        ("convert s0.npy -o o.npy --dtype int8", "--dtype must be one of"),
        ("split s0.npy -o p{}.npy --sizes 1,x", "--sizes must be whole numbers"),
    ],
)
def test_a_failure_is_one_line(shards, line, message):
    names = shards([1.0], [1e6])
    done = halfcat(line)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith(f"halfcat: error: {message}")
    assert sorted(os.listdir()) == names


def test_a_terminal_gets_a_progress_bar(shards):
    shards(np.ones(1000, "f2"))
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        assert halfcat("cat s0.npy -o out.npy", stderr).returncode == 0
        assert b"2.0/2.0 kB" in shown.read(65536)
