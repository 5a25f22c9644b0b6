"""The route of a call on CUDA tensors to the Triton kernels. Imported only when a call may take it."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from halfcat import settings
from halfcat.backends.torch import internals
from halfcat.backends.torch.offsets import Offsets
from halfcat.core.modes import BLANK, DRY
from halfcat.core.status import COMPILING, ON_DEVICE, UNAVAILABLE, UNSUPPORTED
from halfcat.jit import loader
from halfcat.jit.unit import Unit
from halfcat.kernels.cuda import regimes
from halfcat.kernels.cuda.encoding import Floors

#: The oldest GPU that Triton supports.
MIN_CAPABILITY = 80
_SCHEDULE = Unit("halfcat.kernels.cuda.schedule", "schedule_unit")

# Compiled code reads the chosen device's index, and calls back for its launcher, while `_lock` is held.
_lock, _index, _floors = threading.RLock(), (ctypes.c_int64 * 1)(), Floors()
_chosen: list[Any] = [None]


def follow_regimes() -> None:
    """Tell compiled code which regimes go to the kernels by default."""
    for floors, default in ((_floors.joins, regimes.DEFAULT_JOINS), (_floors.cuts, regimes.DEFAULT_CUTS)):
        floors[:] = [max(default[i], 1) if i in default else 0 for i in range(len(floors))]


@cache
def _start() -> None:
    follow_regimes()
    loader.publish("halfcat_settings", settings.current)
    loader.publish("halfcat_cuda_floors", _floors)
    loader.publish("halfcat_torch_chosen_index", _index)
    loader.publish_object("halfcat_torch_launch", lambda encoded: _chosen[0].carry_out(encoded))
    for name, address in loader.link(_SCHEDULE).items():
        loader.publish(f"halfcat_cuda_{name}", address)


@cache
def _unit(offsets: Offsets, device_type: str, padded: bool) -> Unit:
    number = internals.library()[f"aoti_torch_device_type_{device_type}"]()
    parameters = offsets, internals.on_device(offsets, device_type), number, padded
    return Unit("halfcat.backends.torch.cuda_native", "device_unit", parameters)


@cache
def _builtin(unit: Unit, name: str) -> Callable[..., Any]:
    with loader.lock:
        _start()
        return loader.builtin(name, loader.link(unit)[name])


@cache
def launcher_of(device: torch.device) -> Any:
    """The device's launcher, or None if Triton cannot run there."""
    if device.type != "cuda" or torch.version.hip or not find_spec("triton"):
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor < MIN_CAPABILITY:
        return None
    from halfcat.backends.torch.launcher import TorchLauncher

    return TorchLauncher(device, 10 * major + minor)


def run(offsets: Offsets, name: str, mode: int, out: Any, args: tuple[Any, ...], *, wait: bool) -> Any:
    """The result or status of a builtin, on the device of a cut's input or of a join's first input.

    A dry run gives the regime, in words.
    """
    first = args[0] if name == "cut" else args[0][0]
    if type(first) not in (torch.Tensor, torch.nn.Parameter):  # a fake tensor's device need not exist
        return UNSUPPORTED
    if mode & BLANK:  # filling a result bit by bit saves memory only where pages are mapped on first use
        return ON_DEVICE
    if name == "cut" and settings.current.delegate:  # allocate nothing for a cut that no regime would take
        floors = regimes.DEFAULT_CUTS.values()
        if not floors or first.numel() * first.itemsize < min(floors):
            return ON_DEVICE
    launcher = launcher_of(first.device)
    if launcher is None:
        return UNAVAILABLE if first.is_cuda else UNSUPPORTED
    unit = _unit(offsets, first.device.type, name == "pad")
    if not loader.require([_SCHEDULE, unit], wait=wait):
        return COMPILING
    builtin = _builtin(unit, name)
    with _lock:
        _index[0], _chosen[0] = first.get_device(), launcher
        result = builtin(mode, out, args)
    return list(regimes.REGIMES.values())[result[0]] if mode & DRY and type(result) is tuple else result
