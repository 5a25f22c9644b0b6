"""``pad_stack`` against ``pad_sequence``, and against the loop that NumPy users write."""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

import numpy as np

from halfcat.bench.inputs import BACKENDS, filled, in_backend, torch
from halfcat.bench.measure import Case, Contest, Settings, Target
from halfcat.padding import pad_stack

TARGETS = (
    Target("torch inputs against pad_sequence", 2.5, lambda row: row.backend == "torch"),
    Target("NumPy inputs against a loop", 1, lambda row: row.backend == "numpy"),
    Target("worst case", 0.9, combine=min),
)
# Name, count, longest length, the other sizes, dtype.
_BATCHES = (
    ("token ids", 32, 128, (), "int64"),
    ("token ids", 512, 512, (), "int64"),
    ("waveforms", 16, 160_000, (), "float16"),
    ("spectrograms", 32, 1000, (80,), "float16"),
    ("boxes", 64, 50, (4,), "float32"),
    ("hidden states", 128, 512, (768,), "float16"),
)


def _loop(arrays: list[np.ndarray]) -> np.ndarray:
    result = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(result, arrays, strict=True):
        row[: len(array)] = array
    return result


def _contest(backend: str, inputs: list[Any]) -> Contest:
    if backend == "numpy":
        return Contest(backend, partial(pad_stack, inputs), {"numpy loop": partial(_loop, inputs)})
    peer = partial(torch.nn.utils.rnn.pad_sequence, inputs, batch_first=True)
    return Contest(backend, partial(pad_stack, inputs), {"pad_sequence": peer})


def cases(settings: Settings) -> Iterator[Case]:
    draw = Random(settings.seed or 0)
    for name, count, longest, rest, dtype in _BATCHES[:: 2 if settings.quick else 1]:
        if settings.seed is not None:
            count, longest = (round(size * 2 ** draw.uniform(-1.5, 1)) for size in (count, longest))
        lengths = [longest, *(draw.randint(longest // 8, longest) for _ in range(count - 1))]
        arrays = [filled((length, *rest), dtype, salt) for salt, length in enumerate(lengths)]
        contests = [
            _contest(backend, [in_backend(backend, array) for array in arrays]) for backend in BACKENDS
        ]
        yield Case(
            "padding", f"{name}: {count} of up to {arrays[0].shape}", count * arrays[0].nbytes, contests
        )
