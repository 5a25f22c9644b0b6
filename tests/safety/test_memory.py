"""Results are ordinary, whether or not their memory is recycled."""

import gc
import io
import pickle
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import BACKENDS, NumPy, Torch, as_numpy, assert_same, run_python

import halfcat as hc
from halfcat import consuming, dispatch
from halfcat.runtime.control import pool

N = 1 << 20


@pytest.fixture(autouse=True)
def empty_pool(kernels_only):
    gc.collect()
    hc.empty_cache()


def joined(backend, value, n=N):
    return hc.cat([backend.broadcast(backend.array([value]), (n // 2,))] * 2)


def address(x):
    return x.data_ptr() if isinstance(x, torch.Tensor) else x.ctypes.data


def test_a_freed_result_is_reused(backend):
    first = address(joined(backend, 1, 2 * N))
    assert pool.kept.bytes >= 4 * N
    parts = [joined(backend, 2, N // 2) for _ in range(3)]
    assert all(first <= address(part) < first + 4 * N for part in parts)
    del parts
    assert address(joined(backend, 3, 2 * N)) == first


@pytest.mark.parametrize(
    ("kind", "keep", "read"),
    [
        ("numpy", lambda x: x[5:9], np.asarray),
        ("numpy", memoryview, np.asarray),
        ("numpy", torch.from_numpy, as_numpy),
        ("torch", lambda x: x[5:9].detach(), as_numpy),
        ("torch", lambda x: x.numpy(), np.asarray),
        (
            "torch",
            lambda x: x.untyped_storage(),
            lambda s: as_numpy(torch.empty(0, dtype=torch.half).set_(s)),
        ),
        ("torch", torch.to_dlpack, lambda capsule: as_numpy(torch.from_dlpack(capsule))),
        ("torch", torch._lazy_clone, as_numpy),
    ],
)
def test_memory_is_not_reused_under_a_view_or_export(kind, keep, read):
    kept = keep(joined(BACKENDS[kind], 1))
    for _ in range(3):
        joined(BACKENDS[kind], 2)
    assert (read(kept) == 1).all()
    del kept
    assert pool.kept.bytes >= 4 * N


def test_a_torch_result_can_be_resized_shared_and_saved():
    result = joined(Torch, 3)
    assert not result._is_view() and result.untyped_storage().nbytes() == 2 * N
    torch.save(result, file := io.BytesIO())
    assert file.tell() < 2 * N + 2048
    assert (result.resize_(3 * N)[:N] == 3).all()
    shared = joined(Torch, 4).share_memory_()
    joined(Torch, 5)
    assert shared.is_shared() and (shared == 4).all()


def test_a_numpy_result_owns_its_data():
    result = joined(NumPy, 3)
    assert result.flags.owndata and result.flags.writeable and result.base is None
    assert_same(pickle.loads(pickle.dumps(result)), result)
    result.resize(3 * N, refcheck=False)
    assert (result[:N] == 3).all() and not result[N:].any()
    result.resize(4, refcheck=False)
    assert result.tolist() == [3] * 4
    assert np._core.multiarray.get_handler_name() == "default_allocator"


def test_the_cache_is_bounded_and_can_be_emptied(backend):
    with hc.options(cache_bytes=5 * N):
        results = [joined(backend, 1) for _ in range(6)]
        del results
        assert 0 < pool.kept.bytes <= 5 * N
    with hc.options(cache_bytes=0):
        assert pool.kept.bytes == 0
        joined(backend, 1, 32 * N)
        assert pool.kept.bytes == 0
    joined(backend, 1, 32 * N)
    before = psutil.Process().memory_info().rss
    hc.empty_cache()
    assert before - psutil.Process().memory_info().rss > 60 * N


def test_kept_memory_goes_back_without_another_call():
    joined(NumPy, 1, 32 * N)
    before, deadline = psutil.Process().memory_info().rss, time.monotonic() + 60
    while pool.reaping:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert before - psutil.Process().memory_info().rss > 60 * N


def test_memory_that_was_missed_is_kept_for_longer():
    joined(NumPy, 1, 8 * N)
    deadline = time.monotonic() + 60
    while pool.reaping:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert pool.patience == 0
    pool.reaped_at = time.monotonic_ns()  # however long this process has had to wait for a core
    joined(NumPy, 1, 8 * N)
    assert pool.patience > 0
    hc.empty_cache()
    assert pool.patience == 0


def test_kept_memory_goes_back_while_smaller_calls_go_on():
    kept = joined(NumPy, 1, 64 * N)
    joined(NumPy, 1, 16 * N)
    deadline = time.monotonic() + 60
    while pool.kept.bytes > 4 * N:
        assert time.monotonic() < deadline
        assert joined(NumPy, 2)[-1] == 2
        time.sleep(0.02)
    assert kept[0] == kept[-1] == 1


def test_a_growing_result_keeps_little(backend):
    x = row = joined(backend, 1, N // 2)
    for _ in range(60):
        x = hc.cat([x, row])
        assert pool.kept.bytes <= x.nbytes + 24 * N


@pytest.mark.parametrize("sizes", [(10, 22, 33), (1, 2, 4, 8, 16, 32)])
def test_sizes_that_repeat_are_recycled(sizes):
    faults = []
    for _ in range(8):
        for size in sizes:
            last = joined(NumPy, 1, size * N)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    assert 0 in np.diff(faults) and last[-1] == 1


def test_results_of_random_sizes_from_many_threads_never_overlap():
    def churn(seed):
        rng, live = np.random.default_rng(seed), {}
        for value in range(1, 200):
            live[rng.integers(6)] = value, joined(NumPy, value, int(2 ** rng.uniform(17, 22.5)) * 2)
            assert all((x[::1024] == number).all() and x[-1] == number for number, x in live.values())
            if value % 50 == 0:
                hc.empty_cache()

    before = pool.live
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))
    assert pool.live == before and pool.kept.bytes <= pool.peak + 16 * N


def test_kept_results_take_few_mappings(backend):
    def mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    joined(backend, 0)
    before, results = mappings(), [joined(backend, i) for i in range(100)]
    del results[::2]
    resident = psutil.Process().memory_info().rss
    hc.empty_cache()
    assert mappings() - before < 25 and pool.kept.bytes == 0 and resident > psutil.Process().memory_info().rss
    assert [(float(x[0]), float(x[-1])) for x in results] == [(i, i) for i in range(1, 100, 2)]


def test_a_child_can_allocate_although_the_pool_was_locked_at_the_fork():
    run_python("""
        import os, signal, numpy as np, halfcat as hc
        from halfcat.runtime.control import pool
        x = np.ones(1 << 18)
        with hc.options(delegate=False):
            hc.cat([x])
            pool.lock[0] = 1
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(int(hc.cat([x, x]).sum() != 1 << 19))
            pool.lock[0] = 0
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_failed_allocation_gives_the_cache_back():
    run_python(
        """
        import resource, numpy as np, psutil, halfcat as hc
        def result(megabytes):
            return hc.cat([np.broadcast_to(np.uint8(1), (megabytes << 20,))])
        result(300)
        room = psutil.Process().memory_info().vms + (250 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        assert result(500)[-1] == 1
        try:
            result(2000)
        except MemoryError:
            assert result(8).sum() == 8 << 20
        else:
            raise SystemExit("no MemoryError")
    """,
        HALFCAT_CACHE_BYTES=str(1 << 30),
        HALFCAT_THREADS="1",
    )


@pytest.mark.parametrize(("library", "count"), [("numpy", 32), ("numpy", 4096), ("torch", 32)])
def test_consume_peaks_near_the_result(library, count):
    """The inputs lie in malloc's heap, among holes and below a block that stays."""
    hc.cat([np.ones(1), np.ones(1)]), hc.cat([torch.ones(1)])  # fill the disk cache
    printed = run_python(f"""
        import psutil, pathlib, {library} as xp, halfcat as hc
        hc.cat([xp.ones(1 << 21)])
        hc.empty_cache()
        xp.ones(1 << 22, dtype=xp.float32)  # malloc now serves up to this size from the heap
        holes = [b"x" * 9000 for _ in range(2000)][::2]
        before = psutil.Process().memory_info().rss
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        parts = [xp.full(((1 << 26) // {count},), i, dtype=xp.float32) for i in range({count})]
        top = b"x" * (1 << 20)
        result = hc.cat(parts, consume=True)
        status = dict(line.split(":") for line in pathlib.Path("/proc/self/status").read_text().splitlines())
        assert parts == [] and result[:: (1 << 26) // {count}].tolist() == [*range({count})]
        print((int(status["VmHWM"].split()[0]) * 1024 - before) / result.nbytes)
    """)
    assert float(printed) < 1.15


def test_consume_leaves_alone_the_options_and_an_input_that_lives_on(backend, monkeypatch):
    parts = [backend.array(np.full(2 * N, i)) for i in range(1, 5)]
    survivor = parts[2][5:]
    monkeypatch.setattr(hc.settings, "listeners", [pytest.fail])
    assert float(hc.cat(parts, consume=True)[-1]) == 4 and (survivor == 3).all()
    monkeypatch.undo()


def test_consume_keeps_the_list_on_an_error(backend, monkeypatch):
    parts = [joined(backend, 1, 8 * N), backend.array([[1]])]
    before = list(parts)
    with pytest.raises(TypeError, match="empties a list"):
        hc.cat(tuple(parts), consume=True)
    monkeypatch.undo()  # the backend finds what is wrong with a call
    with pytest.raises(hc.ShapeError):
        hc.cat(parts, consume=True)
    assert all(a is b for a, b in zip(parts, before, strict=True))


def test_an_interrupted_consume_loses_nothing(backend, monkeypatch):
    parts = [joined(backend, i, 2 * N) for i in range(4)]
    allowed = iter(range(2))

    def interrupted(*arguments):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return dispatch.call(*arguments)

    monkeypatch.setattr(consuming, "call", interrupted)
    with pytest.raises(KeyboardInterrupt):
        hc.cat(parts, consume=True)
    assert [(len(part), float(part.min()), float(part.max())) for part in parts] == [
        (2 * N, i, i) for i in range(4)
    ]


def test_consume_gives_what_cat_gives(backend):
    wide = backend.array(np.arange(6 * N).reshape(-1, 6) % 1000)
    for parts, dim in (
        ([wide, backend.array([]), wide[:0], wide[:7]], 0),
        ([wide[:, :0], wide, backend.cast(wide, "float32")], -1),
        ([wide[:2]], 0),
    ):
        expected = hc.cat(parts, dim)
        assert_same(hc.cat(parts, dim, consume=True), expected)
        assert parts == []
