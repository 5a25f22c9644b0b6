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
from halfcat.core.status import BLANK, CUT, DRY, ON_DEVICE, PAD, UNAVAILABLE, UNSUPPORTED
from halfcat.jit import loader
from halfcat.kernels.cuda import regimes
from halfcat.kernels.cuda.encoding import Floors

#: The oldest GPU that Triton supports.
MIN_CAPABILITY = 80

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
    for name, address in loader.load("halfcat.kernels.cuda.schedule", "schedule_unit").items():
        loader.publish(f"halfcat_cuda_{name}", address)


@cache
def _builtins(found: internals.Offsets, device_type: str, padded: bool) -> dict[str, Callable[..., Any]]:
    with loader.lock:
        _start()
        number = internals.library()[f"aoti_torch_device_type_{device_type}"]()
        parameters = found, internals.on_device(found, device_type), number, padded
        unit = loader.load("halfcat.backends.torch.cuda_native", "device_unit", *parameters)
    return {name: loader.builtin(name, address) for name, address in unit.items()}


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


def run(found: internals.Offsets, entry: str, *arguments: Any) -> Any:
    """The result or status of one of the builtins, on the device of the whole or of the first piece.

    A dry run gives the regime, in words.
    """
    mode = arguments[2]
    if (
        mode & BLANK
    ):  # a result that is filled bit by bit saves memory only where pages are mapped on first use
        return ON_DEVICE
    first = arguments[0] if entry == "allocate_outputs" else arguments[4] if mode & CUT else arguments[0][0]
    if type(first) not in (torch.Tensor, torch.nn.Parameter):  # a fake tensor's device need not exist
        return UNSUPPORTED
    if (
        entry == "allocate_outputs" and settings.current.delegate
    ):  # make no pieces for a cut that no regime would take
        floors = regimes.DEFAULT_CUTS.values()
        if not floors or first.numel() * first.itemsize < min(floors):
            return ON_DEVICE
    device = first.device
    launcher = launcher_of(device)
    if launcher is None:
        return UNAVAILABLE if first.is_cuda else UNSUPPORTED
    builtin = _builtins(found, device.type, mode >= PAD)[
        "allocate_outputs" if entry == "allocate_outputs" else "copy"
    ]
    with _lock:
        _index[0], _chosen[0] = first.get_device(), launcher
        result = builtin(*arguments)
    return list(regimes.REGIMES.values())[result[0]] if mode & DRY and type(result) is tuple else result
