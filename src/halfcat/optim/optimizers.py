"""The optimizers. Each turns torch's options into the numbers of a rule in ``kernels.optim.rules``."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import ParamsT

from halfcat.kernels.optim.rules import Coefficients
from halfcat.kernels.optim.state import Update
from halfcat.optim.base import Group, Optimizer, State, can_update

Tensor = torch.Tensor
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class _Moving(NamedTuple):
    """The rows of a momentum buffer that may not be zero, for as long as nothing else writes to it."""

    rows: Tensor
    cols: int
    buffer: Tensor
    version: int


def _no_params() -> list[Group]:
    return [{"params": []}]


class SGD(Optimizer):
    """``torch.optim.SGD``. With momentum, a row goes on moving in the steps that give it no gradient.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 4096).half(), freeze=False, sparse=True)
    >>> optimizer = hc.optim.SGD(table.parameters(), lr=1e-4)  # less than half the spacing of float16 at 1
    >>> for _ in range(100):
    ...     optimizer.zero_grad()
    ...     table(torch.tensor([0])).sum().backward()
    ...     optimizer.step()
    >>> round(table.weight[0].float().mean().item(), 3)
    0.99
    """

    _moment_keys = ("momentum_buffer", "")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        stochastic_rounding: bool = True,
    ) -> None:
        flags: Any = {
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        checked = torch.optim.SGD(_no_params(), lr, momentum, dampening, weight_decay, nesterov, **flags)
        self._moving: dict[Tensor, _Moving] = {}
        super().__init__(params, checked, stochastic_rounding=stochastic_rounding)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._moving = {}

    def _rule(self, group: Group, state: State, scale: float) -> tuple[str, Coefficients]:
        momentum = float(group["momentum"])
        rate = 1.0 if state.get("momentum_buffer") is None else 1.0 - group["dampening"]
        numbers = Coefficients(scale, float(group["lr"]), float(group["weight_decay"]), 0.0, momentum, rate)
        return "sgd" if not momentum else "nesterov" if group["nesterov"] else "momentum", numbers

    def _moving_rows(self, param: Tensor, state: State, rule: str, values: Tensor) -> Tensor | None:
        if rule == "sgd":
            return None
        cols = math.prod(values.shape[1:])
        if (buffer := state.get("momentum_buffer")) is None or cols == 0:
            return torch.empty(0, dtype=torch.int64, device=param.device)
        known = self._moving.get(param)
        if known and known.buffer is buffer and (known.version, known.cols) == (buffer._version, cols):
            return known.rows
        return buffer.reshape(-1, cols).any(1).nonzero().view(-1)

    def _finish(self, updates: list[Update], states: list[State], moving: Sequence[Tensor | None]) -> None:
        for update, rows in zip(updates, moving, strict=True):
            if rows is not None:
                cols = math.prod(update.values.shape[1:])
                self._moving[update.weight] = _Moving(rows, cols, update.first, update.first._version)


class Adagrad(Optimizer):
    """``torch.optim.Adagrad``. With ``rowwise``, a row has one sum: that of its mean squares.

    >>> table = torch.nn.EmbeddingBag(1000, 64, sparse=True, dtype=torch.float16)
    >>> optimizer = hc.optim.Adagrad(table.parameters(), rowwise=True)
    >>> table(torch.tensor([[7, 7, 8, 9]])).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[table.weight]["sum"][6:10]
    tensor([0.0000, 0.2500, 0.0625, 0.0625])
    """

    _moment_keys = ("", "sum")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        rowwise: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        numbers = lr, lr_decay, weight_decay, initial_accumulator_value, eps
        checked = torch.optim.Adagrad(
            _no_params(), *numbers, foreach, maximize=maximize, differentiable=differentiable, fused=fused
        )
        super().__init__(params, checked, rowwise=rowwise, stochastic_rounding=stochastic_rounding)

    def add_param_group(self, param_group: Group) -> None:
        """As in torch, the state exists before the first step, so that processes can share it."""
        super().add_param_group(param_group)
        for param in filter(can_update, param_group["params"]):
            self.state[param]["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            self._moment(param, param_group, self.state[param], "sum")

    def share_memory(self) -> None:
        """Move the sums to shared memory."""
        for state in self.state.values():
            state["sum"].share_memory_()

    def _rule(self, group: Group, state: State, scale: float) -> tuple[str, Coefficients]:
        lr = float(group["lr"])
        if group["lr_decay"]:
            lr /= 1 + float(state.get("step", 0)) * group["lr_decay"]
        return "adagrad", Coefficients(scale, lr, float(group["weight_decay"]), float(group["eps"]))

    def _finish(self, updates: list[Update], states: list[State], moving: Sequence[Tensor | None]) -> None:
        for state in states:
            if isinstance(step := state.get("step", 0), Tensor):
                step.add_(_ONE)
            else:  # the state was cleared, or is from an old torch
                state["step"] = _ONE + step


class SparseAdam(Optimizer):
    """``torch.optim.SparseAdam``, which updates only the rows that are in the gradient.

    A dense gradient counts as having every row. With ``rowwise``, a row has one second moment.

    >>> table = torch.nn.Embedding(1000, 64, sparse=True, dtype=torch.bfloat16)
    >>> optimizer = hc.optim.SparseAdam(table.parameters())
    >>> table(torch.tensor([7, 7, 8])).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[table.weight]["exp_avg"][6:9, 0]
    tensor([0.0000, 0.2000, 0.1000])
    """

    _moment_keys = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        rowwise: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        checked = torch.optim.SparseAdam(_no_params(), lr, betas, eps, maximize)
        super().__init__(params, checked, rowwise=rowwise, stochastic_rounding=stochastic_rounding)

    def _rule(self, group: Group, state: State, scale: float) -> tuple[str, Coefficients]:
        (beta1, beta2), step = map(float, group["betas"]), int(state.get("step", 0)) + 1
        lr = float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        return "adam", Coefficients(scale, lr, 0.0, float(group["eps"]), 0.0, 1 - beta1, 1 - beta2)

    def _finish(self, updates: list[Update], states: list[State], moving: Sequence[Tensor | None]) -> None:
        for state in states:
            state["step"] = int(state.get("step", 0)) + 1
