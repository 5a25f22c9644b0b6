"""The route of every call: to the kernels if they take it, and otherwise to NumPy or torch.

A compiled builtin returns a result or an integer status. Callers never see a status. It loads what a
status asks for, without waiting for the compiler, and then hands the call to the operation's fallback.
"""

import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from halfcat import settings
from halfcat.backends.base import DYNAMO, Backend, is_traced
from halfcat.core.status import (
    COMPILING,
    KERNEL,
    MODE_ACTIVE,
    NO_MEMORY,
    NOT_LOADED,
    OK,
    ON_DEVICE,
    REQUIRES_GRAD,
    TINY,
    UNAVAILABLE,
    UNSUPPORTED_DTYPE,
    UNSUPPORTED_OUT,
)
from halfcat.errors import KernelsUnavailable
from halfcat.jit.unit import Unit
from halfcat.kernels.cpu import registry
from halfcat.runtime import control

Arguments = tuple[Any, ...]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

#: Why some kernels are unavailable in this process, latest last.
failures: list[str] = []
_modules = sys.modules


class Builtin(ABC):
    """A compiled entry point, called as ``builtin(operation.spec, out, arguments)``."""

    @abstractmethod
    def units(self, backend: Backend) -> Iterable[Unit]:
        """What it needs besides the copy engine."""

    @abstractmethod
    def link(self, backend: Backend) -> Callable[..., Any]:
        """The builtin, once those units are compiled."""


class Operation(ABC):
    """All that the dispatcher knows of an operation."""

    builtin: Builtin
    #: The integer that tells the builtin which operation this is.
    spec: int

    @abstractmethod
    def precheck(self, backend: Backend, args: Arguments) -> int:
        """OK if this call is worth loading the builtin for, or else the status that says why not."""

    def normalize(self, backend: Backend, out: Any, args: Arguments) -> Arguments:
        """The arguments in the form that the builtin reads, or ``args`` itself. It may raise for bad ones."""
        return args

    def record(self, backend: Backend, out: Any, args: Arguments) -> Any:
        """The kernels' result with gradients recorded, or None to leave the call to ``fallback``."""
        return None

    @abstractmethod
    def fallback(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        """The result by NumPy's or torch's own functions, or an error that names what is wrong."""

    def waits(self, backend: Backend) -> bool:
        """Whether the fallback could give other bits than the kernels, so that a call waits for them."""
        return False

    def load_kernel(self, slot: int, wait: bool) -> int:
        """The status of loading the kernel that the builtin asked for with ``~slot``."""
        raise NotImplementedError

    def run_on_device(self, backend: Backend, out: Any, args: Arguments, wait: bool) -> Any:
        """The result or status of the same builtin on the arrays' own device."""
        return ON_DEVICE


def call(operation: Operation, backend: Backend, out: Any, args: Arguments) -> Any:
    """The operation's result, by the kernels or by its fallback."""
    if DYNAMO in _modules and is_traced():
        return operation.fallback(backend, out, operation.normalize(backend, out, args), MODE_ACTIVE)
    builtin = backend.builtins.get(operation.builtin)
    result = builtin(operation.spec, out, args) if builtin else NOT_LOADED
    if type(result) is not int:
        return result
    normalized = operation.normalize(backend, out, args)
    status = result if normalized is args else OK
    if status == NOT_LOADED:
        status = operation.precheck(backend, args)
    if status == TINY:  # final, and the one case in which a call of `run` would be noticed
        return operation.fallback(backend, out, args, status)
    result, status = run(operation, backend, out, normalized, status)
    if status == REQUIRES_GRAD:
        result = operation.record(backend, out, normalized)
    return operation.fallback(backend, out, normalized, status) if result is None else result


def attempt(operation: Operation, backend: Backend, out: Any, args: Arguments) -> Any:
    """The kernels' result, or None."""
    return run(operation, backend, out, args)[0]


def run(
    operation: Operation, backend: Backend, out: Any, args: Arguments, status: int = OK
) -> tuple[Any, int]:
    """The kernels' result and OK, or None and the final status. ``status`` is that of a try already made."""
    if status == OK and DYNAMO in _modules and is_traced():
        return None, MODE_ACTIVE
    result: Any = status
    emptied = False
    while True:
        if status == OK:
            builtin = backend.builtins.get(operation.builtin)
            result = builtin(operation.spec, out, args) if builtin else NOT_LOADED
        if type(result) is not int:
            return result, OK
        status = (result == NOT_LOADED and operation.precheck(backend, args)) or result
        if status == NOT_LOADED:
            status = _load_builtin(operation.builtin, backend, should_wait() or operation.waits(backend))
        elif status < 0 or status >= KERNEL:
            wait = should_wait() or operation.waits(backend)
            status = operation.load_kernel(~status, wait) if status < 0 else load_copy_kernel(status, wait)
        elif status in (UNSUPPORTED_DTYPE, UNSUPPORTED_OUT) and backend.has_new_dtypes():
            backend.learn_dtypes()
            status = OK
        elif status == NO_MEMORY and not emptied:
            control.empty_cache()
            status, emptied = OK, True
        elif status == ON_DEVICE and backend.tries_device():
            result = _unless_unavailable(lambda: operation.run_on_device(backend, out, args, should_wait()))
            return (None, result) if type(result) is int else (result, OK)
        if status != OK:
            return None, status


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """``torch.compiler.disable``, applied once the program has imported torch's compiler.

    It is for code that makes batches, which a training loop that is compiled whole would otherwise trace.
    """
    disabled: list[Callable[Parameters, Result]] = []

    @wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not disabled and DYNAMO in _modules and hasattr(_modules[DYNAMO], "disable"):
            disabled.append(_modules[DYNAMO].disable(function))
        return (disabled[0] if disabled else function)(*args, **kwargs)

    return wrapper


def should_wait() -> bool:
    """Whether the user has asked that calls wait for the compiler."""
    return bool(settings.current.wait or not settings.current.delegate)


def _unless_unavailable(work: Callable[[], Any]) -> Any:
    """What ``work`` returns, or UNAVAILABLE. The process's first failure gives a warning."""
    if os.name != "posix" or sys.is_finalizing():  # nothing can be imported while the interpreter exits
        return UNAVAILABLE
    try:
        return work()
    except KernelsUnavailable as error:
        cause = str(error)
    if cause not in failures:
        failures.append(cause)
        if len(failures) == 1:
            message = f"halfcat leaves calls to NumPy or torch, which give the same results, because {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    return UNAVAILABLE


def load(units: Callable[[], Iterable[Unit]], link: Callable[[], Any], wait: bool) -> int:
    """Call ``link`` if ``units()`` are compiled, and have them compiled if not.

    Returns OK, COMPILING or UNAVAILABLE. Either function may raise KernelsUnavailable, as a probe does.
    ``link`` runs under the loader's lock, and may be called again by a thread that was waiting for it.
    """

    def work() -> int:
        wanted = [*units()]
        with KernelsUnavailable.instead_of_errors("llvmlite cannot be imported"):
            from halfcat.jit import cache, loader

            cache.identity()  # which asks LLVM what the CPU is, once on each machine
        if not loader.require(wanted, wait=wait):
            return COMPILING
        with loader.lock, KernelsUnavailable.instead_of_errors("compiled code cannot be linked"):
            link()
        return OK

    return _unless_unavailable(work)


def load_copy_kernel(key: int, wait: bool) -> int:
    return load(lambda: [registry.kernel_unit(key)], lambda: registry.link_kernel(key), wait)


def _load_builtin(builtin: Builtin, backend: Backend, wait: bool) -> int:
    def link() -> None:
        registry.start()
        backend.link()
        backend.builtins[builtin] = builtin.link(backend)

    status = load(lambda: [*registry.UNITS, *builtin.units(backend)], link, wait)
    if status == UNAVAILABLE and not sys.is_finalizing():
        backend.builtins[builtin] = lambda *arguments: UNAVAILABLE
    return status
