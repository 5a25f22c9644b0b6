"""Turning the loops on and off, in this process and in fresh ones."""

import os
import subprocess
import sys
import textwrap

import numpy as np

import halfcat as hc
from halfcat import ufuncs
from halfcat.backends.numpy import slots

PRELUDE = """
import sys, threading, warnings
import numpy as np
import halfcat as hc
from halfcat import ufuncs
from halfcat.backends.numpy import slots

def is_fast(dtype="float16"):
    ufuncs.count_elements(True)
    assert (np.full(1000, 3, dtype) * np.full(1000, 2, dtype) == 6).all()
    return (dtype, "multiply") in ufuncs.element_counts()

# Makes the compiler seem to take until `compiled` is set.
def slow_compiler():
    from halfcat.jit import loader
    require, compiled = loader.require, threading.Event()
    loader.require = lambda units, wait: (compiled.wait() if wait else False) and require(units, wait=True)
    return compiled

def finish_waiting():
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()
"""


def run(code, wait="1"):
    command = [sys.executable, "-W", "error", "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | {"HALFCAT_WAIT": wait}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def addresses():
    found = [slots.float16_slot(np.add, "ee->e"), slots.bfloat16_slot(np.add, "ee->e")]
    found += [slots.dtype_slot(np.dtype(name), "argmax") for name in ("float16", "bfloat16")]
    return [slot.original for slot in found]


def test_any_number_of_times():
    before = addresses()
    for _ in range(3):
        with hc.options(wait=True):
            ufuncs.install()
            ufuncs.install()
        during = addresses()
        ufuncs.uninstall()
        ufuncs.uninstall()
        assert set(during).isdisjoint(before)
        assert addresses() == before


def test_bfloat16_joins_once_it_is_imported():
    run("""
        ufuncs.install()
        assert is_fast() and not {"torch", "ml_dtypes", "numba"} & set(sys.modules)
        import ml_dtypes
        assert not is_fast("bfloat16")
        ufuncs.install()
        assert is_fast("bfloat16")
    """)


def test_numpy_answers_until_the_code_is_compiled():
    code = """
        compiled = slow_compiler()
        ufuncs.install()
        assert not is_fast()
        compiled.set()
        finish_waiting()
        assert is_fast()
    """
    run(code, wait="0")


def test_uninstall_while_compiling():
    code = """
        compiled, before = slow_compiler(), slots.builtin_loop(np.add, "ee->e")
        ufuncs.install()
        ufuncs.uninstall()
        compiled.set()
        finish_waiting()
        assert slots.builtin_loop(np.add, "ee->e") == before
    """
    run(code, wait="0")


def test_unknown_structs_leave_numpy_alone_after_one_warning():
    run("""
        slots._UFunc.ntypes = property(lambda self: -1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ufuncs.install()
            ufuncs.install()
        assert ["cannot be replaced" in str(warning.message) for warning in caught] == [True]
        assert not is_fast()
    """)


def test_after_a_fork_and_on_a_small_stack():
    run("""
        import os
        ufuncs.install()
        x = np.ones((2000, 1000), np.float16)
        def work():
            assert ((x + x)[:, ::2] * 3 == 6).all() and (x @ x[:9].T == 1000).all() and is_fast()
        with hc.options(threads=4):
            work()
            threading.stack_size(128 * 1024)
            threading.Thread(target=work).start()
            finish_waiting()
            warnings.simplefilter("ignore", DeprecationWarning)
            if os.fork() == 0:
                work()
                os._exit(0)
        assert os.wait()[1] == 0
    """)
