"""Puts the compiled hooks in the dispatcher's table, and loads the copy kernels that they ask for.

``torch.library`` would register boxed kernels. Those cost each call, even one that is passed on, a heap
allocation for each tensor, and registering one is not safe while another thread calls the operator. Here
only the address of each unboxed CPU kernel is replaced, in one store.
"""

import _thread
import atexit
import ctypes
import os
import time
from contextlib import ExitStack

from halfcat import dispatch, switch
from halfcat.backends.torch import dispatcher, internals
from halfcat.backends.torch.backend import TORCH
from halfcat.backends.torch.hook_state import LOADING, OPERATORS, SYMBOLS, Hooks
from halfcat.core.status import COMPILING, OK
from halfcat.jit.unit import Unit
from halfcat.kernels import observation
from halfcat.kernels.cpu import registry
from halfcat.overrides import memory

_hooks = Hooks()
#: The address of each operator's hook, once they are linked.
_addresses: list[int] = []
_is_wanted = False


def _load_now(key: int, *unused: int) -> int:
    return dispatch.load_copy_kernel(key, wait=True)


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _load_in_thread(key: int) -> None:
    _hooks.wanted[0] = LOADING
    if _load_now(key) == OK:
        _hooks.wanted[0] = 0


def _stop_loading() -> None:
    """A thread must not first ask for the GIL after the interpreter has gone."""
    _hooks.load_now = _hooks.load_in_thread = 0
    while _hooks.wanted[0] > LOADING:
        time.sleep(0.001)


def _after_fork() -> None:
    _hooks.wanted[0] = 0


def _hooks_unit() -> Unit:
    dispatcher.kernels()
    return Unit("halfcat.backends.torch.hooks", "hooks_unit", (TORCH.probe(),))


def _link() -> None:
    from halfcat.jit import loader

    if _addresses:
        return
    registry.start()
    TORCH.link()
    observation.link()
    for name, symbol in SYMBOLS.items():
        loader.publish(f"halfcat_torch_{name}", internals.library()[symbol])
    loader.publish("halfcat_torch_hooks", _hooks)
    functions = loader.link(_hooks_unit())
    addresses = [functions[operator.hook] for operator in OPERATORS]
    if not all(map(dispatcher.can_unwind, addresses)):
        raise RuntimeError("torch's exceptions could not pass through it")
    memory.link()
    _hooks.load_now = id(loader.keep_forever(_load_now))
    _hooks.load_in_thread = ctypes.cast(loader.keep_forever(_load_in_thread), ctypes.c_void_p).value
    atexit.register(_stop_loading)
    os.register_at_fork(after_in_child=_after_fork)
    _addresses.extend(addresses)


def _update_table() -> None:
    """An operator whose kernel another library has replaced, before or since, is left as it is."""
    with switch.lock:
        if _addresses:
            memory.turn(_is_wanted)
        for number, hook in enumerate(_addresses):
            kernel = dispatcher.kernels()[number]
            if _is_wanted and kernel.unboxed not in (0, hook):
                _hooks.originals[number], _hooks.functors[number] = kernel.unboxed, kernel.functor
                kernel.unboxed = hook
            elif not _is_wanted and kernel.unboxed == hook:
                kernel.unboxed = _hooks.originals[number]


def load(wait: bool) -> int:
    status = dispatch.load(
        lambda: [*registry.UNITS, observation.UNIT, _hooks_unit(), memory.unit()], _link, wait
    )
    _update_table()
    return status


def _uninstall() -> None:
    global _is_wanted
    _is_wanted = False
    _update_table()


def install(undo: ExitStack) -> None:
    """If the code is not compiled yet, a thread waits for it, and torch makes the calls meanwhile."""
    global _is_wanted
    _is_wanted = True
    undo.callback(_uninstall)
    if _addresses:
        _update_table()
    # The probe needs real tensors, and a new thread has no modes.
    elif TORCH.defers_loading() or load(dispatch.should_wait()) == COMPILING:
        _thread.start_new_thread(load, (True,))
