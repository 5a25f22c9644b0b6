"""Imports, exit and other CPUs."""

import os
from pathlib import Path

from support import run_python

import halfcat as hc

JOIN = """
import sys, numpy as np, halfcat as hc
x = np.arange(1 << 21, dtype="int32").reshape(-1, 8)
assert "kernels join" in hc.explain([x, x], 1)
assert np.array_equal(hc.cat([x, x], 1), np.concatenate([x, x], 1))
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


def test_bounds_checking_stops_an_overrun(tmp_path):
    program = """
        import ctypes, os, signal
        from halfcat.jit import loader
        from halfcat.core.table import AXES
        address = loader.link(loader.Unit("safety.overrun", "poke_unit"))["poke"]
        poke = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)
        poke(AXES - 1)
        if not (child := os.fork()):
            os._exit(poke(AXES))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGABRT
    """
    path = os.pathsep.join(str(Path(file).parents[1]) for file in (__file__, hc.__file__))
    run_python(program, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(tmp_path), PYTHONPATH=path)


def test_a_cpu_without_vector_extensions():
    tests = Path(__file__).parents[1]
    chosen = "numpy and (every_value_casts or error_state or match_the_backend)"
    arguments = ["-q", "-k", chosen, str(tests / "test_casts.py"), str(tests / "test_random_layouts.py")]
    run_python(
        f"import pytest; raise SystemExit(pytest.main({arguments}))",
        NUMBA_CPU_NAME="generic",
        HALFCAT_TEST_SEEDS="2",
    )


def test_calls_work_while_the_interpreter_exits():
    assert "4000000" in run_python("""
        import numpy as np, halfcat as hc
        class Late:
            def __del__(self, stack=hc.stack, x=np.ones(2_000_000), print=print):
                print(stack([x, x], 1).size)
        hc.cat([np.ones(1 << 16)])
        late = Late()
    """)
