"""Loads units of compiled code, from the disk cache where it can.

A *unit* is a function that returns a list of ``@compiled`` functions. Its object code is cached
whole and refers to everything outside itself by symbol name, so a cache hit needs the linker
(llvmlite) and not Numba, whose import and start-up cost ten times as much. Numba's own cache would
also miss an edited intrinsic and fail where no folder is writable.
"""

import ctypes
import gc
import hashlib
import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from halfcat.settings import hold_across_fork

#: Held while code is loaded, and by callers while they publish what they loaded.
lock = threading.RLock()
hold_across_fork(lock)

CHECKS_BOUNDS = os.environ.get("NUMBA_BOUNDSCHECK") == "1"

_PACKAGE = Path(__file__).parents[1]
# The folders and modules that any unit may draw code or constants from. A unit's own folder counts as well.
_SHARED_SOURCES = ("settings", "jit", "core", "runtime", "kernels", "backends")
_DIGEST_BYTES = 32
_METH_FASTCALL = 0x80


def keep_forever(value: Any) -> Any:
    """Leak ``value``: worker threads and the destructors of results outlive the interpreter's modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def publish(name: str, target: Any) -> None:
    """Give compiled code a symbol for an address, a ctypes struct or a C function."""
    if isinstance(target, ctypes.Structure | ctypes.Array):
        target = ctypes.addressof(keep_forever(target))
    llvm.add_symbol(name, ctypes.cast(target, ctypes.c_void_p).value)


def publish_object(name: str, value: object) -> None:
    """Give compiled code a symbol for a Python object."""
    publish(name, id(keep_forever(value)))


@cache
def cpu() -> tuple[str, str]:
    """The CPU's name and features, which Numba's variables override as they do for Numba."""
    name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    features = "" if name.lower() == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    name, features = cpu()
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, reloc=reloc, jit=True)


@cache
def _engine() -> llvm.ExecutionEngine:
    return keep_forever(llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine()))


@cache
def _source_digest(name: str) -> bytes:
    digest = hashlib.sha256()
    for path in sorted([*_PACKAGE.glob(f"{name}.py"), *_PACKAGE.glob(f"{name}/**/*.py")]):
        digest.update(path.read_bytes())
    return digest.digest()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def _write(path: Path, content: bytes) -> None:
    with suppress(OSError):  # with nowhere to write, each process compiles for itself
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        os.replace(file.name, path)


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


_loaded: dict[tuple[Any, ...], dict[str, int]] = {}


def load(module: str, unit: str, *parameters: Any) -> dict[str, int]:
    """Return the addresses, by name, of the C functions that ``module.unit(*parameters)`` lists.

    Every symbol that the unit uses must have been published. ``parameters`` need a stable ``repr``.
    """
    with lock:
        key = (module, unit, parameters)
        if key not in _loaded:
            sources = [_source_digest(name) for name in (*_SHARED_SOURCES, module.split(".")[1])]
            identity = (key, sources, cpu(), CHECKS_BOUNDS, sys.version, sys.abiflags, llvmlite.__version__)
            tag = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
            root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir()
            path = Path(root, "halfcat", f"{unit}-{tag}")
            content = _read(path)
            if content is None:
                with collector_paused():  # scanning torch's objects again and again adds a third
                    content = _compile(module, unit, parameters, tag)
                _write(path, content)
            names, _, code = content.partition(b"\n")
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[key] = {
                name: engine.get_function_address(f"{name}_{tag}") for name in names.decode().split()
            }
        return _loaded[key]


def _compile(module: str, unit: str, parameters: tuple[Any, ...], tag: str) -> bytes:
    from halfcat.jit.compiler import emit

    functions = getattr(importlib.import_module(module), unit)(*parameters)
    exports = {f"{function.__name__}_{tag}": function for function in functions}
    names = " ".join(function.__name__ for function in functions)
    return names.encode() + b"\n" + emit(exports, target_machine())


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(name: str, address: int) -> Callable[..., Any]:
    """Wrap a compiled ``(self, args, count)`` function as a Python builtin: 20 ns a call, GIL held."""
    definition = keep_forever(_MethodDef(name.encode(), address, _METH_FASTCALL, None))
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(definition), None, None)
