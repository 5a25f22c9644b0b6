"""``hc.optim`` on half tables against torch's optimizers in float32, alone and in a training step."""

import warnings
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import torch
from halfcat.bench.measure import Case, Contest, Settings, Target

TARGETS = (
    Target("step against torch in float32", 8, lambda row: row.group.startswith("step")),
    Target("the worst step", 3, lambda row: row.group.startswith("step"), combine=min),
    Target("whole training step", 3, lambda row: row.group.startswith("training")),
)
#: The fields of ``recommender.Sizes``.
_SIZES = [(4, 20_000, 16, 256, 4), (26, 100_000, 64, 2048, 1)]
_MORE_SIZES = [(26, 100_000, 64, 2048, 10), (1, 2_000_000, 128, 8192, 8), (2, 30_000, 300, 4096, 1)]
_OPTIMIZERS: list[tuple[str, str, dict[str, Any]]] = [
    ("Adagrad", "float16", {"lr": 0.01, "eps": 1e-3}),
    ("SparseAdam", "bfloat16", {"lr": 0.001, "eps": 1e-3}),
    ("SGD", "float16", {"lr": 1e-4}),
    ("SGD", "bfloat16", {"lr": 1e-5, "momentum": 0.9}),
]
#: Batches that are used in turn, so that a step does not find its rows in the cache.
BATCHES = 4


def _contest(sizes: Any, name: str, half: Any, options: dict[str, Any], seed: int, whole: bool) -> Contest:
    """A whole training step, which gives its loss, or a step on ready gradients, which gives a table."""
    from halfcat.bench.recommender import Recommender, draw_ids, train_step

    generator = torch.Generator().manual_seed(seed)
    batches = [draw_ids(sizes, generator) for _ in range(BATCHES)]
    clicks, model = torch.rand(sizes.batch, generator=generator).round(), Recommender(sizes, half)
    gradients: list[list[Any]] = []
    for ids in () if whole else batches:
        train_step(model, [], ids, clicks)
        gradients.append([weight.grad for weight in model.tables.parameters()])
        model.zero_grad()

    def stepper(module: Any, model: Any) -> Callable[[], Any]:
        weights = [*model.tables.parameters()]
        optimizers = [
            getattr(module, name)(weights, **options),
            torch.optim.SGD(model.head.parameters(), 1e-6),
        ]
        ids = cycle(batches)
        ready = cycle(
            [[grad.to(weights[0].dtype) for grad in grads if grad is not None] for grads in gradients]
        )

        def step() -> Any:
            for weight, grad in zip(weights, next(ready), strict=True):
                weight.grad = grad
            optimizers[0].step()
            return weights[0]

        return (lambda: torch.tensor(train_step(model, optimizers, next(ids), clicks))) if whole else step

    def agree(ours: Any, theirs: Any) -> bool:
        return torch.allclose(ours.float(), theirs, rtol=torch.finfo(half).eps, atol=1e-6)

    peers = {"torch": stepper(torch.optim, Recommender(sizes, torch.float32))}
    return Contest("torch", stepper(hc.optim, model), peers, agree)


def cases(settings: Settings) -> Iterator[Case]:
    if not torch:
        return
    from halfcat.bench.recommender import Sizes

    warnings.filterwarnings("ignore", "Sparse invariant checks")  # from torch's Adagrad
    rng = np.random.default_rng(settings.seed)
    for numbers in _SIZES if settings.quick else _SIZES + _MORE_SIZES:
        scales = [1] * 5 if settings.seed is None else rng.uniform(0.3, 1.2, 5)
        sizes = Sizes(*(max(int(number * scale), 1) for number, scale in zip(numbers, scales, strict=True)))
        for name, half, options in _OPTIMIZERS:
            label = f"{name}{' with momentum' * ('momentum' in options)}, {half}"
            nbytes = 2 * sizes.tables * sizes.batch * sizes.bag * sizes.cols
            for whole in (False,) if name == "SGD" else (False, True):
                contest = _contest(sizes, name, getattr(torch, half), options, settings.seed or 0, whole)
                yield Case(f"{'training' if whole else 'step'}: {label}", str(sizes), nbytes, [contest])
