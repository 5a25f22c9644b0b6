"""What ``enable`` does to a whole process: imports, handles, compilation, forks and exit."""

import json
import sys
from pathlib import Path

import torch
from support import run_python
from torch.utils.data._utils import collate, fetch

import halfcat as hc
from halfcat.backends.torch import dispatcher

IS_ON = """
        def is_on():
            from halfcat.backends.torch import dispatcher
            from halfcat.overrides import operators
            return [kernel.unboxed for kernel in dispatcher.kernels()] == operators._addresses
"""


def test_torchs_own_samples_and_error_inputs():
    path = Path(__file__).with_name("opinfo.py")
    counts = json.loads(run_python(f"import runpy; runpy.run_path({str(path)!r}, run_name='__main__')"))
    assert counts["samples"] > 1000 and counts["errors"] > 40 and counts["taken"] > 500


def test_the_last_handle_restores_everything():
    import multiprocessing.spawn

    def state():
        kernels = [kernel.unboxed for kernel in dispatcher.kernels()]
        patched = fetch._MapDatasetFetcher.fetch, multiprocessing.spawn.get_preparation_data
        sparse = torch._C._dispatch_dump("aten::_coalesce")
        return kernels, dict(collate.default_collate_fn_map), *patched, sparse, list(sys.meta_path)

    before = state()
    for _ in range(2):
        with hc.options(wait=True):
            first, second = hc.enable(), hc.enable()
        first.remove()
        first.remove()
        assert all(on != off for on, off in zip(state()[:-1], before, strict=False))
        second.remove()
        assert state() == before


def test_torch_may_be_imported_later_even_by_halfcat():
    run_python(
        IS_ON
        + """
        import importlib.util, sys, halfcat as hc
        hc.enable()
        assert importlib.util.find_spec("torch").origin and "torch" not in sys.modules
        import halfcat.sparse, torch
        assert is_on() and type(torch.__spec__.loader) is type(hc.__spec__.loader)
        sparse = torch.eye(2).half().to_sparse()
        assert (sparse + sparse).values().tolist() == [2, 2]
        """,
        HALFCAT_WAIT="1",
    )


def test_torch_works_while_the_code_is_missing_and_then_switches():
    with hc.options(wait=True), hc.enable():
        torch.ones(512, 512).half().T.contiguous()
    run_python(
        IS_ON
        + """
        import os, threading, time, torch, halfcat as hc
        from halfcat.jit import loader
        from halfcat.kernels.cpu.registry import kernels
        compiled, require = threading.Event(), loader.require
        def require_slowly(units, wait):
            return compiled.wait(None if wait else 0) and require(units, wait=wait)
        loader.require = require_slowly
        x = torch.arange(512 * 512.0).view(512, 512).half()
        expected = x.T.contiguous()
        hc.enable()
        assert torch.equal(x.T.contiguous(), expected) and not is_on()
        compiled.set()
        while not (is_on() and kernels.count > 1):  # the hook asks for the transposition
            assert torch.equal(x.T.contiguous(), expected)
            time.sleep(0.01)
        if os.fork() == 0:
            os._exit(int(x.T.contiguous().numpy().tobytes() != expected.numpy().tobytes()))
        assert os.wait()[1] == 0
        x.float().T.contiguous()  # the process ends while a thread loads this kernel
        """,
        HALFCAT_WAIT="0",
    )


def test_a_failed_probe_leaves_torch_alone_after_one_warning():
    run_python(
        """
        import warnings, torch, halfcat as hc
        from halfcat.backends.torch import hook_state
        from halfcat.overrides import operators
        hook_state.SYMBOLS["missing"] = "no_such_symbol"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                with hc.enable():
                    assert torch.cat([torch.ones(9999)] * 2).sum() == 19998 and not operators._addresses
        assert len(caught) == 1 and "no_such_symbol" in str(caught[0].message)
        """
    )
