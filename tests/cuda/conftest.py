"""Where the kernels run: on the GPU if there is one, and otherwise on CPU tensors in Triton's interpreter.

The interpreter gets a copy of the kernels' module, so that the same process can also compile them.
"""

import contextlib
import importlib.util
from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton
from triton.runtime import interpreter

from halfcat.backends.torch import cuda as route
from halfcat.backends.torch.backend import TORCH
from halfcat.core.status import ON_DEVICE
from halfcat.kernels.cuda import kernels
from halfcat.kernels.cuda.launch import Launcher
from halfcat.ops.copy import Cut, Join
from halfcat.ops.pad import Pad

HAS_GPU = torch.cuda.is_available()


def pytest_report_header():
    return f"Triton kernels run on: {torch.cuda.get_device_name() if HAS_GPU else 'the interpreter'}"


class Started(NamedTuple):
    name: str
    programs: int
    constants: tuple


class Interpreter(Launcher):
    """The real launcher, with CPU memory and the interpreter in place of the device."""

    def __init__(self):
        super().__init__(capability=80)
        spec = importlib.util.find_spec(kernels.__name__)
        self.kernels, self.capturing = importlib.util.module_from_spec(spec), False
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.interpret = True
            spec.loader.exec_module(self.kernels)
        for name, helper in list(vars(self.kernels).items()):
            if name.startswith("_") and isinstance(helper, interpreter.InterpretedFunction):
                setattr(self.kernels, name, helper.rewrite())  # or each call would patch all of Triton again

    def empty(self, count):
        return torch.empty(count, dtype=torch.int64)

    def upload(self, words):
        assert not self.capturing
        return torch.frombuffer(words, dtype=torch.int64).clone()

    def is_capturing(self):
        return self.capturing

    def start(self, name, programs, arguments, constants):
        with np.errstate(all="ignore"):
            getattr(self.kernels, name)[programs,](*arguments, *constants)


def check_hint(handle, hint, promised):
    """The interpreter ignores what a kernel promises the compiler. On a GPU a false promise is a fault."""
    handle.attr[hint] = promised
    for axis, amount in enumerate(promised):
        values = np.moveaxis(handle.data, axis, -1).astype(np.int64)
        if hint == "tt.divisibility":
            run = handle.attr.get("tt.contiguity", [1] * len(promised))[axis]
            assert not (values[..., ::run] % amount).any(), f"addresses are not multiples of {amount}"
        else:
            step = handle.get_element_ty().primitive_bitwidth // 8 if hint == "tt.contiguity" else 0
            runs = values.reshape(-1, amount)
            assert (np.diff(runs) == step).all(), f"{hint} is not {amount} on axis {axis}"


@pytest.fixture(scope="session")
def the_interpreter():
    return Interpreter()


@pytest.fixture
def interpreted(monkeypatch, the_interpreter):
    """Give every device the interpreter as its launcher."""
    monkeypatch.setattr(route, "launcher_of", lambda device: the_interpreter)
    monkeypatch.setattr(interpreter.TensorHandle, "set_attr", check_hint)
    return the_interpreter


@pytest.fixture
def device(request, monkeypatch):
    """The device whose tensors go to the Triton kernels."""
    if HAS_GPU:
        return torch.device("cuda", torch.cuda.current_device())
    request.getfixturevalue("interpreted")
    for operation in (Join, Cut, Pad):  # as the CPU's builtins answer for CUDA tensors
        monkeypatch.setitem(TORCH.builtins, operation.builtin, lambda *arguments: ON_DEVICE)
    return torch.device("cpu")


@pytest.fixture
def launches(device, monkeypatch):
    """The copying kernels that have been started."""
    launcher, started = route.launcher_of(device), []
    start = launcher.start

    def record(name, programs, arguments, constants):
        if name != "write_words":
            started.append(Started(name, programs, constants))
        start(name, programs, arguments, constants)

    monkeypatch.setattr(launcher, "start", record)
    return started


@pytest.fixture
def captured(device, monkeypatch):
    """A context in which work is recorded and not done. It gives the function that replays the work."""

    @contextlib.contextmanager
    def in_graph():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph.replay

    @contextlib.contextmanager
    def in_list():
        launcher, nodes = route.launcher_of(device), []
        with monkeypatch.context() as patch:
            patch.setattr(launcher, "capturing", True)
            patch.setattr(launcher, "start", lambda *node: nodes.append(node))
            yield lambda: [launcher.start(*node) for node in nodes]

    return in_graph if HAS_GPU else in_list


@pytest.fixture
def place(device):
    """Moves a CPU tensor to the device with its strides, its offset and the rest of its storage."""

    def move(tensor):
        storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device, copy=True)
        moved = torch.empty(0, dtype=tensor.dtype, device=device)
        return moved.set_(storage.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    return move
