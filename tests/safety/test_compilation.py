"""The background compiler, the disk cache, and what happens when either of them or a probe fails."""

import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import run_python

import halfcat as hc
from halfcat.jit import cache, loader
from halfcat.jit.image import Image, map_image
from halfcat.jit.unit import Unit

SOURCE, TESTS = Path(hc.__file__).parents[1], Path(__file__).parents[1]
#: A unit that compiles in a moment.
SMALL = """
import sys
from halfcat.jit import cache, loader
from halfcat.jit.unit import Unit
unit = Unit("safety.overrun", "poke_unit")
"""
#: Calls of each kind, with their right answers. It prints the warnings, and then how a join is explained.
EVERY_KIND = """
import json, warnings, halfcat as hc, {library} as xp
x = xp.ones((256, 256), dtype=xp.float16)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        assert hc.cat(hc.split(x, 99, 1), 1).tolist() == x.tolist()
        assert hc.pad_stack([x, x[:9]], fill=3)[1, 8:10, 0].tolist() == [1, 3]
        assert hc.math.sum(hc.math.mul(x, 0.125)) == 8192
        assert hc.math.index_add(x, 0, [1] * 256, x)[:2, 0].tolist() == [1, 257]
    explained = hc.explain([x, x])
print(json.dumps([[str(each.message) for each in caught], explained]))
"""


def run_with(folder, code, **environment):
    """The temporary folder holds a cache too, so it is ``folder`` as well."""
    path = os.pathsep.join([*environment.pop("path", ()), str(SOURCE), str(TESTS)])
    return run_python(
        code, **{"NUMBA_CACHE_DIR": str(folder), "TMPDIR": str(folder), "PYTHONPATH": path, **environment}
    )


def compilers_for(folder):
    running = psutil.process_iter(["cmdline"])
    return [each for each in running if any(str(folder) in word for word in each.info["cmdline"] or ())]


@pytest.fixture
def cached():
    """The folder of this process's entries, with those that a plain join needs."""
    with hc.options(delegate=False):
        hc.cat([np.ones(2)]), hc.cat([torch.ones(2)])
    return cache.writable_folder()


def test_cold_programs_wait_for_nothing_and_share_one_compiler(tmp_path):
    program = """
        import os, sys, numpy as np, halfcat as hc
        x = np.arange(1 << 20, dtype="int32").reshape(-1, 8)
        assert np.array_equal(hc.cat([x, x]), np.concatenate([x, x])) and "numba" not in sys.modules
        print(hc.explain([x, x]))
        try:
            os.wait()
        except ChildProcessError:
            pass
        else:
            raise SystemExit("the compiler was this program's child")
    """
    with ThreadPoolExecutor() as pool:
        printed = list(pool.map(lambda _: run_with(tmp_path, program, HALFCAT_WAIT="0"), range(3)))
    assert any("NumPy joins" in each and "not compiled yet" in each for each in printed)
    (compiler,) = compilers_for(tmp_path)  # which has outlived them
    while compiler.is_running() and compiler.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.1)
    assert "kernels join" in run_with(tmp_path, program, HALFCAT_WAIT="0")


def test_a_running_program_switches_to_a_kernel_and_survives_interrupts(tmp_path, cached):
    shutil.copytree(cached, tmp_path / "halfcat" / cache.identity(), ignore=shutil.ignore_patterns("line_*"))
    program = """
        import signal, time, numpy as np, halfcat as hc
        x = np.arange(1 << 18).reshape(256, -1)[:, ::2]
        assert "not compiled yet" in hc.explain([x])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            with hc.options(wait=True):
                hc.cat([x])
            time.sleep(60)
        except KeyboardInterrupt:
            pass
        while "stepped rows" not in hc.explain([x]):
            assert np.array_equal(hc.cat([x]), x)
            time.sleep(0.02)
        assert np.array_equal(hc.cat([x]), x)
    """
    run_with(tmp_path, program, HALFCAT_WAIT="0", PYTHONWARNINGS="error")


def test_a_warm_program_loads_no_llvm_and_maps_no_code_writable(cached):
    run_python("""
        import sys, numpy as np, halfcat as hc, psutil
        with hc.options(delegate=False):
            assert hc.cat([np.ones(2)]).tolist() == [1, 1]
        assert "llvmlite.binding" not in sys.modules
        code, maps = hc.runtime.control.core["take"], psutil.Process().memory_maps(grouped=False)
        spans = [(range(*(int(end, 16) for end in each.addr.split("-"))), each.perms) for each in maps]
        assert [perms for span, perms in spans if code in span] == ["r-xp"]
    """)


def test_another_cpu_in_the_same_cache_gets_entries_of_its_own(tmp_path):
    program = (
        SMALL
        + """
from halfcat.jit import target
target.fingerprint, target.cpu = lambda: [{0!r}], lambda: ({1!r}, "")
print(cache.target_variables()["NUMBA_CPU_NAME"], cache.identity())
"""
    )
    first, other, again = (
        run_with(tmp_path, program.format(*machine)).split()
        for machine in (("one", "haswell"), ("two", "znver4"), ("one", "not asked"))
    )
    assert first == again and (first[0], other[0]) == ("haswell", "znver4") and first[1] != other[1]


def test_a_symbol_that_nobody_has_is_an_error():
    with pytest.raises(AttributeError, match="halfcat_unknown"):
        map_image(Image({}, [(0, "halfcat_unknown", 0)], 0, bytes(8)), loader._resolve)


def test_only_whole_entries_in_places_that_others_cannot_write_are_read(tmp_path):
    folder = tmp_path / "halfcat" / "release" / "target"
    assert cache.prepare(folder)
    cache.write_entry(entry := folder / "entry", b"code")
    assert cache.read_entry(entry) == b"code"
    for path in (entry, folder, folder.parent, folder.parents[1]):
        mode = path.stat().st_mode
        for writers in (0o020, 0o002):
            path.chmod(mode | writers)
            assert cache.read_entry(entry) is None and (path == entry or not cache.prepare(folder))
        path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(entry, 54321, -1)
        assert cache.read_entry(entry) is None
        os.chown(entry, 0, -1)
    assert cache.read_entry(shutil.copy(entry, folder / "renamed")) is None
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.read_entry(entry) is None


def test_old_releases_are_pruned_and_other_files_are_not(tmp_path):
    root = tmp_path / "halfcat"
    releases = [root / f"release-{age:024x}" for age in range(6)]
    for age, release in enumerate(releases):
        assert cache.prepare(release / "target")
        os.utime(release, (0, 1000 - age))
    (root / f"runs_unit-{0:032x}").touch(), (root / "notes.txt").touch()
    cache.prune(releases[-1] / "target")
    assert set(root.iterdir()) == {*releases[: cache.KEPT_RELEASES - 1], releases[-1], root / "notes.txt"}


def test_installed_entries_serve_a_user_with_another_home(tmp_path):
    shutil.copytree(SOURCE / "halfcat", tmp_path / "halfcat", ignore=shutil.ignore_patterns("__pycache__"))
    environment = {"NUMBA_CACHE_DIR": "", "path": [str(tmp_path)], "TMPDIR": str(tmp_path)}
    builder, user = ({"XDG_CACHE_HOME": str(tmp_path / name), **environment} for name in ("builder", "user"))
    run_with("", SMALL + "loader.link(unit); assert cache.install(loader.fetched)", **builder)
    run_with("", SMALL + "assert loader.require([unit], wait=False)", **user)


def test_zipped_releases_have_keys_of_their_own_and_a_frozen_one_has_none(tmp_path):
    keys = []
    for number in range(2):
        with zipfile.ZipFile(archive := tmp_path / f"{number}.zip", "w") as zipped:
            for path in SOURCE.glob("halfcat/**/*.py"):
                edit = b"# edited\n" * (number and path.name == "runs.py")
                zipped.writestr(str(path.relative_to(SOURCE)), path.read_bytes() + edit)
        keys.append(run_with(tmp_path, SMALL + "print(cache.identity())", path=[str(archive)]).strip())
    assert keys[0] == str(cache.identity()) != keys[1]
    frozen = "sys.frozen, cache._source_files = True, lambda item: ()\n"
    checks = "assert not loader.require([unit], wait=False) and loader.link(unit)['poke']"
    run_with(tmp_path / "cache", SMALL + frozen + checks)
    assert not (tmp_path / "cache").exists()


def test_a_user_without_a_home_gets_a_folder_among_the_temporary_files(tmp_path):
    homeless = """
import os, pwd
del os.environ["HOME"]
pwd.getpwuid = {}.__getitem__
print(cache.writable_folder())
"""
    printed = run_with("", SMALL + homeless, XDG_CACHE_HOME="", HOME="", TMPDIR=str(tmp_path))
    assert printed.startswith(f"{tmp_path}/halfcat-{os.geteuid()}/")


def test_no_folder_need_be_writable(tmp_path):
    """A path below a file cannot be written even by root. Numba's own switches must not matter either."""
    (file := tmp_path / "file").touch()
    run_with(file, SMALL + "assert loader.link(unit)['poke']", TMPDIR=str(file), NUMBA_DISABLE_JIT="1")


@pytest.mark.parametrize(
    ("module", "source", "cause"),
    [
        ("numba", "raise ImportError('an incompatible release')", "an incompatible release"),
        ("numba", "import os; os._exit(3)", "ended without a result"),
        ("llvmlite", "raise OSError('no shared library')", "no shared library"),
    ],
)
def test_a_broken_compiler_costs_one_warning(tmp_path, module, source, cause):
    (tmp_path / f"{module}.py").write_text(source)
    printed = run_with(tmp_path, EVERY_KIND.format(library="numpy"), path=[str(tmp_path)])
    (warning,), explained = json.loads(printed)
    assert cause in warning and cause in explained


@pytest.mark.parametrize(
    ("library", "damage", "cause"),
    [
        ("numpy", "from halfcat.backends.numpy import internals; internals.WRITEABLE = 1 << 20", "fields"),
        ("numpy", "import numpy; del numpy._core._multiarray_umath._UFUNC_API", "_UFUNC_API"),
        ("torch", "from halfcat.backends.torch import internals; internals.HANDLE_OFFSET += 8", "TensorImpl"),
        ("torch", "import torch; del torch._C._len_torch_dispatch_stack", "_len_torch_dispatch_stack"),
        ("torch", "import torch; torch._C._dispatch_keys = None", "not callable"),
    ],
)
def test_a_failed_probe_costs_one_warning(library, damage, cause):
    (warning,), explained = json.loads(run_python(damage + EVERY_KIND.format(library=library)))
    assert "failed halfcat's probe" in warning and cause in warning and cause in explained


def test_the_probe_of_torch_ignores_the_default_device(monkeypatch):
    """``set_default_tensor_type`` moves factories to a device without a mode, as this does."""
    from halfcat.backends.torch import internals

    expected, empty = internals.probe(), torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, **options: empty(*args, **{"device": "meta"} | options))
    assert internals.probe() == expected


def test_a_unit_that_does_not_compile_is_named_and_not_tried_again():
    unit = Unit("halfcat.no_such_module", "any_unit")
    for wait in (True, False):
        with pytest.raises(
            RuntimeError, match=r"compiling halfcat\.no_such_module failed \(ModuleNotFoundError"
        ):
            loader.require([unit], wait=wait)


def test_the_warm_up_command_reports_a_failure_in_one_line(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('an incompatible release')")
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    environment = dict.fromkeys(("NUMBA_CACHE_DIR", "TMPDIR"), str(tmp_path))
    environment["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{SOURCE}"
    command = [sys.executable, "-m", "halfcat", "warm-up", "--no-torch"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "an incompatible release" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("sizes", "waits"), [((1 << 20, 1 << 20), False), ((1, 1 << 23), True)])
def test_consuming_waits_only_where_it_saves_memory(sizes, waits, monkeypatch):
    asked = []
    monkeypatch.setattr("halfcat.backends.numpy.backend.NUMPY.builtins", {})
    monkeypatch.setattr(loader, "require", lambda units, wait: asked.append(wait))
    with hc.options(wait=False, delegate=True):
        assert len(hc.cat([np.ones(size, np.uint8) for size in sizes], consume=True)) == sum(sizes)
    assert any(asked) == waits
