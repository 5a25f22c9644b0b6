"""Gets the code of units, from the disk cache or the compiler, and links it into this process.

The code refers to everything outside itself by symbol name, so loading it needs neither Numba nor LLVM.
"""

import ctypes
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from halfcat.errors import KernelsUnavailable
from halfcat.jit import background, cache
from halfcat.jit.image import Image, map_image
from halfcat.jit.unit import Unit
from halfcat.settings import hold_across_fork

#: Held while code is linked, and by callers while they publish what they linked.
lock = threading.RLock()
hold_across_fork(lock)

#: Seconds between two looks for a unit that is being compiled, by calls that do not wait for it.
RECHECK_SECONDS = 0.05
#: Seconds for which a failure to compile is believed by other processes, which then do not try again.
FAILURE_SECONDS = 600
#: Compilers that a process starts for one unit before it gives up. One may be exiting just as it is asked.
MAX_STARTS = 3
_METH_FASTCALL = 0x80

#: The stored image of every unit that this process has needed.
fetched: dict[Unit, bytes] = {}
_linked: dict[Unit, dict[str, int]] = {}
_symbols: dict[str, int] = {}
_failures: dict[Unit, str] = {}
_next_look: dict[Unit, float] = {}
_starts: Counter[Unit] = Counter()


def keep_forever(value: Any) -> Any:
    """Leak ``value``: worker threads and the destructors of results outlive the interpreter's modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def publish(name: str, target: Any) -> None:
    """Give compiled code a symbol for an address, a ctypes struct or a C function."""
    if isinstance(target, ctypes.Structure | ctypes.Array):
        target = ctypes.addressof(keep_forever(target))
    _symbols[name] = _address(target)


def publish_object(name: str, value: object) -> None:
    """Give compiled code a symbol for a Python object."""
    publish(name, id(keep_forever(value)))


def _fail(unit: Unit, cause: str) -> KernelsUnavailable:
    _failures[unit] = f"compiling {unit.module} failed ({cause})"
    return KernelsUnavailable(_failures[unit])


def _compile_here(unit: Unit) -> None:
    with lock:
        try:
            from halfcat.jit.compiler import compile_unit

            fetched[unit] = compile_unit(unit)
        except Exception as error:
            raise _fail(unit, background.describe(error)) from error
    if folder := cache.writable_folder():
        cache.write_entry(folder / cache.name_of(unit), fetched[unit])


def _request(units: list[Unit], since: float) -> bool:
    """Ask the background compiler for units. False if there can be none."""
    folder = cache.writable_folder() if background.can_start() else None
    if folder is None:
        return False
    for unit in units:
        if cause := background.failure(folder, unit, since):
            raise _fail(unit, cause)
        if _starts[unit] > MAX_STARTS:
            raise _fail(unit, "the compiler's process ended without a result")
        background.request(folder, unit)
    try:
        with lock:
            if background.start(folder):
                _starts.update(units)
    except TimeoutError:  # from the program's own signal handler
        raise
    except OSError:  # no process can be started, or the file system has no locks
        return False
    return True


def require(units: Iterable[Unit], *, wait: bool) -> bool:
    """Whether the code of all these units is at hand. What is missing gets compiled in the background.

    Raises KernelsUnavailable if a unit does not compile. Without a background compiler, which needs a
    writable folder and a Python executable, code is compiled in this process, and only if ``wait``.
    """
    missing, since = [unit for unit in units if unit not in fetched], time.time()
    for unit in missing:
        if unit in _failures:
            raise KernelsUnavailable(_failures[unit])
        if not wait and time.monotonic() < _next_look.get(unit, 0):
            return False
    while True:
        fetched.update({unit: code for unit in missing if (code := cache.find(unit))})
        missing = [unit for unit in missing if unit not in fetched]
        if not missing:
            return True
        try:
            requested = _request(missing, since if wait else since - FAILURE_SECONDS)
            if wait and not requested:
                _compile_here(missing[0])
        except (FileNotFoundError, FileExistsError):  # the folder has just been deleted
            _starts.update(missing)
        except TimeoutError:
            raise
        except OSError as error:
            raise _fail(missing[0], background.describe(error)) from error
        if not wait:
            _next_look.update(dict.fromkeys(missing, time.monotonic() + RECHECK_SECONDS))
            return False
        time.sleep(2 * background.POLL_SECONDS)


def _resolve(symbol: str) -> int:
    """What halfcat has not published is the interpreter's or the C library's."""
    return _symbols[symbol] if symbol in _symbols else _address(ctypes.pythonapi[symbol])


def link(unit: Unit) -> dict[str, int]:
    """The addresses, by name, of the unit's C functions. It waits for a unit that was not ``require``d.

    Every symbol that the unit uses must have been published.
    """
    require([unit], wait=True)
    with lock:
        if unit not in _linked:
            _linked[unit] = map_image(Image.from_bytes(fetched[unit]), _resolve)
        return _linked[unit]


def link_shared(unit: Unit) -> dict[str, int]:
    """Link a unit, and publish each of its functions to other units as ``halfcat_<name>``."""
    for name, address in (functions := link(unit)).items():
        publish(f"halfcat_{name}", address)
    return functions


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(name: str, address: int, bound: object = None) -> Callable[..., Any]:
    """Wrap a compiled ``(self, args, count)`` function as a Python builtin: 20 ns a call, GIL held.

    It gets ``bound`` as its ``self``.
    """
    definition = keep_forever(_MethodDef(name.encode(), address, _METH_FASTCALL, None))
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(definition), bound, None)
