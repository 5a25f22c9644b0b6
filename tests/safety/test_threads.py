"""Threads, forks, and the cores that a call may use."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import as_numpy, run_python

import halfcat as hc
from halfcat.runtime import control, limits

needs_two_cores = pytest.mark.skipif(
    sys.platform != "linux" or limits.usable(set()) < 2, reason="needs Linux and two cores"
)


def test_torchs_global_state_is_left_alone():
    run_python("""
        import numpy as np, torch, halfcat as hc
        torch.set_num_threads(3)
        before = torch.__config__.parallel_info(), torch.get_rng_state().tolist(), np.geterr()
        hc.cat([np.ones(1 << 22)]), hc.cat([torch.ones(1 << 22)])
        assert before == (torch.__config__.parallel_info(), torch.get_rng_state().tolist(), np.geterr())
    """)


def test_threads_call_at_once_while_another_changes_the_list(backend, kernels_only):
    n, stop = 100_000, threading.Event()
    inputs = [backend.array(np.full(n, i), "int32") for i in range(8)]

    def churn():
        while not stop.is_set():
            for i in range(8):
                inputs[i] = backend.array(np.full(n, i), "int32")

    def call(_):
        return all((as_numpy(hc.stack(inputs)) == np.arange(8)[:, None]).all() for _ in range(25))

    with hc.options(threads=3), ThreadPoolExecutor(9) as pool:
        churning = pool.submit(churn)
        try:
            assert all(pool.map(call, range(8)))
        finally:
            stop.set()
        churning.result()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_fork_during_and_after_parallel_calls(library):
    run_python(
        f"""
        import os, threading, numpy as np, {library} as xp, halfcat as hc
        x = xp.arange(1 << 21)
        def is_right():
            return np.array_equal(np.asarray(hc.cat([x, x]))[1 << 21 :], np.arange(1 << 21))
        def keep_calling():
            while not stop:
                hc.cat([x, x])
        assert is_right()
        stop, thread = False, threading.Thread(target=keep_calling)
        thread.start()
        for _ in range(10):
            if not (child := os.fork()):
                serial = "Threads: 1." in hc.explain([x, x]) and is_right()
                with hc.options(threads=2):
                    os._exit(0 if serial and is_right() else 1)
            stop = stop or os.waitpid(child, 0)[1] != 0
        failed, stop = stop, True
        assert is_right() and not failed
        """,
        timeout=120,
    )


class Joining(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return hc.cat([torch.full((1 << 19,), i)] * 2)


def test_results_cross_from_loader_workers():
    hc.cat([torch.ones(1 << 22)])
    loader = torch.utils.data.DataLoader(
        Joining(), batch_size=None, num_workers=1, timeout=60, multiprocessing_context="fork"
    )
    assert [int(batch.sum()) for batch in loader] == [0, 1 << 20]


@needs_two_cores
def test_torchs_team_is_used_only_once_torch_has_started_it():
    """If halfcat started it, torch would hang in a forked child."""
    run_python(
        """
        import os, signal, numpy as np, torch, halfcat as hc
        from halfcat.runtime.control import openmp, team
        torch.set_num_threads(2)
        small, large = [torch.ones(1000)] * 500, [torch.from_numpy(np.ones(1 << 21))]
        with hc.options(delegate=False):
            hc.cat(small[:1]), hc.cat([np.ones(1)])
        before = len(os.listdir("/proc/self/task"))
        for inputs in (small, large, [np.ones(1 << 21)]) * 5:
            hc.cat(inputs, out=hc.cat(inputs))
        assert team.size == 1 and len(os.listdir("/proc/self/task")) <= before + 1
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int(torch.ones(1 << 22).add(1).min() != 2))
        assert os.waitpid(child, 0)[1] == 0

        if "libomp" in open("/proc/self/maps").read():  # only GNU OpenMP's team is shared
            raise SystemExit(openmp.pool_offset)
        assert openmp.pool_offset and not openmp.sampled
        for _ in range(5000):  # on a busy machine the team seldom has its cores
            large[0].add_(0)
            assert hc.cat(small).sum() == 500_000
            if openmp.backoff_until:
                break
        else:
            raise SystemExit("the team was never used")
        """,
        HALFCAT_CACHE_BYTES="0",  # no timer thread
    )


def test_a_child_that_imports_halfcat_keeps_off_the_team_that_it_inherited():
    run_python("""
        import os, signal, torch
        x = torch.ones(1 << 21).add(1)
        if not (child := os.fork()):
            signal.alarm(120)
            import halfcat as hc
            with hc.options(delegate=False):
                is_right = (hc.cat([x, x]).numpy() == 2).all()
            os._exit(int(not is_right or hc.runtime.control.openmp.pool_offset != 0))
        assert os.waitpid(child, 0)[1] == 0
    """)


@needs_two_cores
def test_workers_start_only_for_calls_that_are_worth_it():
    run_python(
        """
        import time, numpy as np, halfcat as hc
        from halfcat.runtime import control
        medium, large = np.ones(1 << 17), np.ones(1 << 22)
        for _ in range(20):
            hc.cat([medium])
            time.sleep(0.001)
        control.this_thread.serial = True
        hc.cat([large])
        assert control.team.size == 0
        control.this_thread.serial = False
        hc.cat([large])
        assert control.team.size >= 1
        while not control.team.workers[0].asleep[0]:
            time.sleep(0.001)
        """,
        HALFCAT_DELEGATE="0",
    )


def test_the_serial_switch_belongs_to_one_thread():
    def switched():
        control.this_thread.serial = True
        return control.thread_limit()

    with hc.options(threads=3), ThreadPoolExecutor(1) as pool:
        assert pool.submit(switched).result() == 1
        assert control.thread_limit() == 3


@needs_two_cores
def test_more_threads_than_cores_give_right_results_and_stay_within_the_affinity():
    """Workers lose their cores in the middle of jobs here, and are moved to the caller's and back."""
    run_python(
        """
        import os, numpy as np, halfcat as hc
        cpus = set(sorted(os.sched_getaffinity(0))[:2])
        os.sched_setaffinity(0, cpus)
        before, x = set(os.listdir("/proc/self/task")), np.arange(1 << 22)
        for _ in range(30):
            assert np.array_equal(hc.stack([x, x], 1)[:, 1], x)
        workers = set(os.listdir("/proc/self/task")) - before
        assert len(workers) >= 7 and all(os.sched_getaffinity(int(t)) <= cpus for t in workers)
        """,
        HALFCAT_THREADS="8",
        HALFCAT_DELEGATE="0",
    )


@needs_two_cores
def test_openmp_binding_leaves_the_other_cores_usable():
    run_python(
        """
        import os
        cpus = set(sorted(os.sched_getaffinity(0))[:2])
        os.sched_setaffinity(0, cpus)
        import numpy as np, torch, halfcat as hc
        torch.set_num_threads(2)
        x, before = np.ones(1 << 22), set(os.listdir("/proc/self/task"))
        assert len(os.sched_getaffinity(0)) == 1 and "Threads: 2." in hc.explain([x])
        hc.cat([x])
        others = cpus - os.sched_getaffinity(0)
        assert others in [os.sched_getaffinity(int(t)) for t in set(os.listdir("/proc/self/task")) - before]
        """,
        OMP_PROC_BIND="true",
        HALFCAT_DELEGATE="0",
    )


V1 = "4:memory:/other\n3:cpu,cpuacct:/job/step", "cgroup cgroup rw,cpu,cpuacct"
V2 = "0::/job/step", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("version", "root", "files", "expected"),
    [
        (V2, "/", {"job/step/cpu.max": "400000 100000"}, 4),
        (V2, "/", {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}, 2),
        (V2, "/", {"job/step/cpu.max": "800000 100000", "cpu.max": "50000 100000"}, 1),
        (V2, "/", {"job/step/cpu.max": "max 100000", "other/cpu.max": "1 1"}, 64),
        (V2, "/job", {"step/cpu.max": "300000 100000"}, 3),
        (V1, "/job/step", {"cpu.cfs_quota_us": "300000", "cpu.cfs_period_us": "50000"}, 6),
        (V1, "/", {"job/cpu.cfs_quota_us": "-1", "job/cpu.cfs_period_us": "100000"}, 64),
        (("nonsense", ""), "/", {}, 64),
    ],
)
@needs_two_cores
def test_a_cpu_quota_limits_the_threads(version, root, files, expected, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(version[0] + "\n")
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 {root} {tmp_path}/fs rw shared:4 - {version[1]}\n")
    for name, text in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "PROCESS", tmp_path)
    monkeypatch.setattr(limits, "quota", limits.quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    try:
        assert control.thread_limit() == control.team.limit == expected
    finally:
        monkeypatch.undo()
        control.thread_limit()


@pytest.mark.parametrize(
    ("mount", "name"),
    [("cgroup2 cgroup2 rw", "memory.max"), ("cgroup cgroup rw,memory", "memory.limit_in_bytes")],
)
def test_a_containers_memory_limits_what_is_kept(mount, name, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text("0::/job\n4:memory:/job\n")
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 / {tmp_path} rw shared:4 - {mount}\n")
    (tmp_path / "job").mkdir()
    (tmp_path / name).write_text("40000000\n"), (tmp_path / "job" / name).write_text("max\n")
    with monkeypatch.context() as patch:
        patch.setattr(limits, "PROCESS", tmp_path)
        patch.setattr(limits, "memory", limits.memory.__wrapped__)
        with hc.options(delegate=False):
            results = [hc.cat([np.ones(1 << 20)]) for _ in range(4)]
            del results
            assert 0 < control.pool.kept.bytes <= 10_000_000
            patch.undo()


def test_more_cores_than_the_team_has_room_for(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(limits, "usable", lambda places: 384)
        patch.setattr(torch, "get_num_threads", lambda: 384)
        limit = control.thread_limit()
    assert control.thread_limit() <= limit == len(control.team.workers)
