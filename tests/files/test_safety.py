"""Outputs appear whole or not at all, inputs are never harmed, and resources stay bounded."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import halfcat as hc
from halfcat.files import staging
from halfcat.runtime.control import thread_limit

ROWS = np.arange(600, dtype="f2").reshape(-1, 3)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and unnamed files")


@pytest.fixture(params=["unnamed", "named"])
def any_staging(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(staging, "_UNNAMED", "/no/such/folder/")


def test_an_existing_file_needs_force(shards, any_staging):
    names = shards(ROWS, ROWS)
    Path("p1.npy").write_text("precious")
    with pytest.raises(FileExistsError, match=r"p1\.npy exists: add force=True"):
        hc.files.split(names[0], "p{}.npy", parts=2)
    assert sorted(os.listdir()) == ["p1.npy", *names]
    hc.files.cat(names, "p1.npy", force=True)
    assert np.load("p1.npy").shape == (400, 3)
    assert sorted(os.listdir()) == ["p1.npy", *names]


def test_a_file_that_appears_meanwhile_is_kept(shards, any_staging):
    with pytest.raises(FileExistsError):
        hc.files.cat(shards(ROWS), "out.npy", progress=lambda *counts: Path("out.npy").write_text("theirs"))
    assert Path("out.npy").read_text() == "theirs"


@pytest.mark.parametrize("alias", [None, os.link, os.symlink])
def test_an_input_is_never_replaced(shards, alias):
    names = shards(ROWS, ROWS)
    if alias:
        alias(names[1], "alias.npy")
    with pytest.raises(ValueError, match="is also an input"):
        hc.files.cat(names, "alias.npy" if alias else "./s1.npy", force=True)
    with pytest.raises(ValueError, match="is also an input"):
        hc.files.split(names[1], "s{}.npy", parts=2, force=True)
    assert all(np.array_equal(np.load(name), ROWS) for name in names)


def test_parts_that_are_one_file_are_refused(shards):
    (name,) = shards(ROWS)
    os.symlink("p0.npy", "p1.npy")
    os.mkdir("d0")
    os.symlink("d0", "d1")
    for pattern in ("p{}.npy", "d{}/p.npy", "d{}/../q.npy"):
        with pytest.raises(ValueError, match=r"the outputs \S+ and \S+ are one file"):
            hc.files.split(name, pattern, parts=2, force=True)
    assert sorted(os.listdir()) == ["d0", "d1", "p1.npy", name] and not os.listdir("d0")


def test_other_threads_keep_their_options(shards, tile_bytes):
    tile_bytes(64)
    seen = set()

    def look(*counts):
        with ThreadPoolExecutor(1) as other:
            seen.add((thread_limit(), other.submit(thread_limit).result()))

    with hc.options(threads=2):
        hc.files.cat(shards(ROWS), "out.npy", progress=look)
        assert seen == {(1, 2)} and thread_limit() == 2


def test_permissions_and_links_are_as_numpy_save_leaves_them(shards, any_staging):
    names, before = shards(ROWS), os.umask(0o027)
    try:
        hc.files.cat(names, "out.npy")
    finally:
        os.umask(before)
    assert os.stat("out.npy").st_mode & 0o777 == 0o640
    os.chmod("out.npy", 0o600)
    os.symlink("out.npy", "link.npy")
    hc.files.cat(names * 2, "link.npy", force=True)
    assert os.stat("out.npy").st_mode & 0o777 == 0o600
    assert os.path.islink("link.npy") and len(np.load("out.npy")) == 400


@pytest.mark.parametrize("call", ["pwritev", "fsync"])
def test_a_full_disk_leaves_the_old_files(shards, any_staging, tile_bytes, monkeypatch, call):
    tile_bytes(64)
    names, real, calls = shards(ROWS, ROWS), getattr(os, call), iter(range(15))

    def filling(*arguments):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    os.rename(names[1], "p0.npy")
    monkeypatch.setattr(os, call, filling)
    with pytest.raises(OSError, match=r"No space left on device: 'p\d+\.npy'"):
        hc.files.split(names[0], "p{}.npy", parts=12 if call == "pwritev" else 20, force=True)
    assert sorted(os.listdir()) == ["p0.npy", names[0]]
    assert np.array_equal(np.load("p0.npy"), ROWS)


def test_short_reads_and_writes_are_continued(shards, monkeypatch):
    names = shards(ROWS, ROWS + 1)
    for name, real in (("preadv", os.preadv), ("pwritev", os.pwritev)):
        monkeypatch.setattr(os, name, lambda file, runs, at, real=real: real(file, [runs[0][:7]], at))
    hc.files.cat(names, "out.npy", 1)
    assert np.array_equal(np.load("out.npy"), np.hstack([ROWS, ROWS + 1]))


@pytest.mark.parametrize(("size", "message"), [(200, "became shorter"), (5000, "changed")])
def test_an_input_that_changes_meanwhile_is_an_error(shards, tile_bytes, size, message):
    tile_bytes(64)
    names = shards(ROWS, ROWS)
    with pytest.raises(ValueError, match=rf"s1\.npy {message} while"):
        hc.files.cat(names, "out.npy", progress=lambda *counts: os.truncate(names[1], size))
    assert sorted(os.listdir()) == names


@linux_only
@pytest.mark.parametrize(
    ("number", "parts", "status"),
    [(signal.SIGKILL, 2, -9), (signal.SIGTERM, 20, 143), (signal.SIGINT, 20, 130)],
)
def test_a_kill_leaves_nothing(shards, number, parts, status):
    names = shards(ROWS)
    code = f"""if True:
        import os, signal
        from halfcat.cli import app
        from halfcat.files.stored import Stored
        signal.signal(signal.SIGINT, signal.default_int_handler)
        Stored.write = lambda *arguments: os.kill(os.getpid(), {int(number)})
        app()
    """
    words = ["split", *names, "-o", "p{}.npy", "--parts", str(parts)]
    assert subprocess.run([sys.executable, "-c", code, *words], timeout=60).returncode == status
    assert os.listdir() == names


def test_more_shards_than_descriptors(shards):
    (name,) = shards(ROWS.T)
    code = f"""
        import resource, halfcat as hc
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        plan = hc.files.split({name!r}, "p{{}}.npy", parts=100, dim=1)
        hc.files.cat(plan.outputs, "out.npy", 1)
    """
    run_python(code)
    assert np.array_equal(np.load("out.npy"), ROWS.T)


@linux_only
def test_memory_does_not_follow_the_size():
    """Inputs of 480 MB, as holes, in mixed orders, which take the largest tiles."""
    for i in range(2):
        np.lib.format.open_memmap(f"s{i}.npy", "w+", "f4", (10_000, 6_000), fortran_order=bool(i))
    code = """
        import os, sys, halfcat as hc
        with hc.options(threads=16):
            hc.files.cat(["s0.npy", "s1.npy"], "out.npy", 1, dtype="float16")
        assert os.path.getsize("out.npy") > 240e6 and not {"torch", "ml_dtypes"} & set(sys.modules)
        os.remove("out.npy")
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    assert int(run_python(code)) * 1024 < 300e6


def test_offsets_past_four_gigabytes():
    from halfcat.files import npy
    from halfcat.files.stored import File

    whole = np.lib.format.open_memmap("a.npy", "w+", "u1", (5, 2**30))
    whole[3:, -2:] = [[1, 2], [3, 4]]
    whole.flush()
    block = np.empty((2, 2), "u1")
    npy.read(File("a.npy", "a.npy"), os.path.getsize("a.npy")).arrays[npy.KEY].read((3, 2**30 - 2), block)
    assert block.tolist() == [[1, 2], [3, 4]]


def test_progress_counts_up_to_the_total(shards, tile_bytes):
    tile_bytes(64)
    seen = []
    hc.files.cat(shards(ROWS, ROWS), "out.npy", progress=lambda *counts: seen.append(counts))
    assert len(seen) > 10 and seen == sorted(set(seen)) and seen[-1] == (2400, 2400)
