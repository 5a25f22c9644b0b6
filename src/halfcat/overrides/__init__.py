"""``enable``: halfcat's kernels under the names that a program already calls.

``operators`` changes torch's dispatcher, ``memory`` its allocator, ``batches`` its DataLoader, and
``workers`` how processes are spawned. Each is installed when the program imports what it changes, which
``imports`` watches for.
"""

import warnings
from contextlib import ExitStack
from functools import partial

from halfcat import switch, ufuncs
from halfcat.errors import KernelsUnavailable
from halfcat.overrides import workers
from halfcat.overrides.imports import ImportWatcher

__all__ = ["enable"]


def _install_in_numpy(undo: ExitStack) -> None:
    undo.callback(ufuncs.uninstall)
    ufuncs.install()


def _install_in_torch(undo: ExitStack) -> None:
    from halfcat import sparse
    from halfcat.overrides import batches, operators

    operators.install(undo)
    batches.install(undo)
    undo.enter_context(sparse.enable())


#: By the module whose import each waits for. ml_dtypes brings bfloat16's loops.
_INSTALLERS = {
    "numpy": _install_in_numpy,
    "ml_dtypes": _install_in_numpy,
    "torch": _install_in_torch,
    "multiprocessing.spawn": workers.install,
}


def _install(undo: ExitStack) -> None:
    later, pending = undo.enter_context(ExitStack()), dict(_INSTALLERS)

    def install(name: str) -> None:
        """This may run inside the program's own import statement, which must not fail for it."""
        try:
            with switch.lock, ExitStack() as changes:
                if name in pending:  # unless another thread has just removed the last handle
                    pending.pop(name)(changes)
                    later.enter_context(changes.pop_all())
        except (AttributeError, ImportError, KernelsUnavailable) as error:  # private names have changed
            warnings.warn(f"halfcat.enable() leaves {name} as it is: {error}", RuntimeWarning, stacklevel=1)

    watcher = ImportWatcher({name: partial(install, name) for name in pending})
    undo.callback(pending.clear)
    undo.callback(watcher.stop)
    watcher.start()


_switch = switch.Switch(_install)


def enable() -> switch.Handle:
    """Run torch's own joins, copies and DataLoader batches, and NumPy's half math, on halfcat's kernels.

    Large tensors get recycled memory. Results and errors stay the same. It includes ``sparse.enable()``.
    torch may be imported before or after. It holds for the whole process and its workers, until the handle's
    ``remove()`` or the end of its ``with`` block.

    >>> with hc.enable():
    ...     torch.cat([torch.ones(2), torch.zeros(1)])
    tensor([1., 1., 0.])
    """
    return _switch.turn_on()


workers.startup.append(enable)
