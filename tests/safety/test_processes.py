"""Imports, threads, forks, signals, the disk cache and other CPUs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import as_numpy, run_python

import halfcat as hc

JOIN = """
import sys, numpy as np, halfcat as hc
x = np.arange(1 << 21, dtype="int32").reshape(-1, 8)
assert "kernels join" in hc.explain([x, x], 1)
assert np.array_equal(hc.cat([x, x], 1), np.concatenate([x, x], 1))
print("numba" in sys.modules)
"""


def test_importing_and_tiny_calls_load_nothing_heavy():
    run_python("""
        import sys, numpy as np, halfcat as hc
        hc.unstack(hc.stack(hc.split(hc.cat([np.ones(4), np.ones(4)]), 2)))
        hc.caffe2.concat([np.ones((1, 1))])
        hc.empty_cache()
        heavy = {"torch", "numba", "llvmlite", "ml_dtypes", "click", "rich"} & set(sys.modules)
        assert not heavy, heavy
        import torch
        hc.cat([torch.ones(2)] * 2)
        hc.cat([torch.ones(1 << 20, device="meta")] * 2)
        assert "llvmlite" not in sys.modules
    """)


def test_a_small_first_input_does_not_keep_the_kernels_unloaded():
    run_python("""
        import sys, numpy as np, halfcat as hc
        for _ in range(2):
            result = hc.cat([np.ones(1), np.ones(1 << 20)])
        assert np._core.multiarray.get_handler_name(result) == "halfcat"
    """)


def test_many_tiny_calls_load_the_kernel_that_they_lack():
    run_python("""
        import numpy as np, halfcat as hc
        x = np.ones(4000, "float32")
        for _ in range(100):
            hc.pad_stack([x[:1], x[:2]])
        assert "kernels join" in hc.explain([x]) and "tiny" in hc.explain([x], dtype="float16")
        for _ in range(200):
            hc.cat([x], dtype="float16")
        assert "kernels join" in hc.explain([x], dtype="float16")
    """)


def test_ml_dtypes_may_be_imported_late():
    run_python(JOIN + 'import ml_dtypes\nassert "kernels join" in hc.explain([x.astype(ml_dtypes.bfloat16)])')


def test_processes_share_a_cold_cache_and_a_damaged_file_is_rebuilt(tmp_path):
    with ThreadPoolExecutor() as pool:
        assert "True\n" in list(pool.map(lambda _: run_python(JOIN, NUMBA_CACHE_DIR=str(tmp_path)), range(2)))
    assert run_python(JOIN, NUMBA_CACHE_DIR=str(tmp_path)) == "False\n"
    (path,) = tmp_path.glob("halfcat/runs_unit-*")
    path.write_bytes(path.read_bytes()[:-100])
    assert run_python(JOIN, NUMBA_CACHE_DIR=str(tmp_path)) == "True\n"


def test_no_folder_need_be_writable(tmp_path):
    """A path below a file cannot be written even by root. Numba's own switches must not matter either."""
    (tmp_path / "file").touch()
    run_python(JOIN, NUMBA_CACHE_DIR=str(tmp_path / "file"), NUMBA_DISABLE_JIT="1")
    assert not list(Path(hc.__file__).parent.rglob("*.nb[ic]"))


def test_bounds_checking_stops_an_overrun(tmp_path):
    program = """
        import ctypes, os, signal
        from halfcat.jit import loader
        from halfcat.core.table import AXES
        address = loader.load("safety.overrun", "poke_unit")["poke"]
        poke = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)
        poke(AXES - 1)
        if not (child := os.fork()):
            os._exit(poke(AXES))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGABRT
    """
    tests = str(Path(__file__).parents[1])
    run_python(program, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(tmp_path), PYTHONPATH=tests)


def test_a_cpu_without_vector_extensions():
    tests = Path(__file__).parents[1]
    chosen = "numpy and (every_value_casts or error_state or match_the_backend)"
    arguments = ["-q", "-k", chosen, str(tests / "test_casts.py"), str(tests / "test_random_layouts.py")]
    run_python(
        f"import pytest; raise SystemExit(pytest.main({arguments}))",
        NUMBA_CPU_NAME="generic",
        HALFCAT_TEST_SEEDS="2",
    )


def test_an_unknown_torch_layout_hands_over_to_torch():
    run_python("""
        import torch, halfcat as hc
        from halfcat.backends.torch import internals
        internals.HANDLE_OFFSET += 8
        x = torch.arange(100_000)
        assert torch.equal(hc.cat(hc.split(x, 999)), x)
        assert "this build of the backend" in hc.explain([x])
    """)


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


def test_numpy_calls_keep_off_torchs_threads_after_a_late_one():
    run_python(
        """
        import numpy as np, torch, halfcat as hc
        from halfcat.runtime.control import core, team
        torch.set_num_threads(2)
        def uses_own_workers(x):
            with hc.options(threads=2):
                assert hc.cat([x]).sum() == 1 << 20
            return team.parallel_for == core["parallel_for"]
        assert not uses_own_workers(torch.ones(1 << 20))
        for backoff in (0, 1):
            team.backoff = backoff
            assert uses_own_workers(np.ones(1 << 20)) == backoff
        """
    )


def test_numpy_calls_do_not_start_torchs_threads():
    """If they did, torch would hang in a forked child."""
    run_python(
        """
        import os, numpy as np, torch, halfcat as hc
        hc.cat([torch.ones(5000)] * 2)
        hc.cat([np.ones(1 << 22)])
        if not (child := os.fork()):
            os._exit(int(torch.ones(1 << 22).add(1).min() != 2))
        assert os.waitpid(child, 0)[1] == 0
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


def test_calls_work_while_the_interpreter_exits():
    assert "4000000" in run_python("""
        import numpy as np, halfcat as hc
        class Late:
            def __del__(self, stack=hc.stack, x=np.ones(2_000_000), print=print):
                print(stack([x, x], 1).size)
        hc.cat([np.ones(1 << 16)])
        late = Late()
    """)
