"""The joins of tensors that require gradients, forward plus backward."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from halfcat.bench.inputs import torch
from halfcat.bench.joins import case_of, contest, hosted
from halfcat.bench.measure import Call, Case, Contest, Settings, Target
from halfcat.bench.workloads import workloads

TARGETS = (Target("against torch", 1), Target("worst case", 0.9, combine=min))


def _step(forward: Call, inputs: list[Any], grad: Any) -> Any:
    result = forward()
    return [result, *torch.autograd.grad(result, inputs, grad)]


def cases(settings: Settings) -> Iterator[Case]:
    for regime, work in workloads(settings) if torch else ():
        if work.inputs[0].dtype.kind == "f":
            inputs = [tensor.requires_grad_() for tensor in hosted("torch", work)]
            plain = contest("torch", work, inputs)
            name, peer = next(iter(plain.peers.items()))
            step = partial(_step, inputs=inputs, grad=peer().detach())
            yield case_of(
                regime, work, [Contest("torch", partial(step, plain.ours), {name: partial(step, peer)})]
            )
