"""A whole DataLoader epoch with ``collate`` against one with ``default_collate``, workers' start included.

The samples are in memory, so that collation and transport are the work. The trainer reads every batch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import BACKENDS, filled, in_backend, torch
from halfcat.bench.measure import Case, Contest, Settings, Target

TARGETS = (
    Target("against default_collate", 4),
    Target("with workers", 4, lambda row: not row.name.endswith(" 0 workers")),
    Target("worst case", 1.5, combine=min),
)
#: An epoch draws from this many batches of distinct samples, which keeps the suite's memory small.
DISTINCT_BATCHES = 4
CACHE_LINE = 64


class Work(NamedTuple):
    group: str
    name: str
    batch_size: int
    batches: int
    sample: Callable[[str, int], Any]  # from the backend and the sample's number
    ours: Callable[[Any], Any] = hc.collate


def _image(shape: tuple[int, ...], backend: str, i: int) -> Any:
    return in_backend(backend, filled(shape, salt=i)), i % 1000


def _record(width: int, backend: str, i: int) -> Any:
    arrays = {
        "state": filled((width,), salt=i),
        "action": filled((8,), "float32", i),
        "goal": filled((4, 4), salt=i),
        "items": filled((20,), "int64", i),
    }
    scalars = {"reward": i / 7, "step": i, "done": i % 5 == 0}
    return {name: in_backend(backend, array) for name, array in arrays.items()} | scalars


def _tokens(longest: int, backend: str, i: int) -> Any:
    length = Random(i).randint(longest // 8, longest)
    arrays = {"ids": filled((length,), "int64", i), "weights": filled((length,), salt=i)}
    return {name: in_backend(backend, array) for name, array in arrays.items()} | {"label": i % 2}


def _torch_padded(samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch = {}
    for name in ("ids", "weights"):
        rows = [sample[name] for sample in samples]
        tensors = rows if torch.is_tensor(rows[0]) else [torch.from_numpy(row) for row in rows]
        batch[name] = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
    return batch | {"label": torch.utils.data.default_collate([sample["label"] for sample in samples])}


def _works(settings: Settings) -> Iterator[Work]:
    draw = Random(settings.seed)

    def near(usual: int) -> int:
        return usual if settings.seed is None else draw.randint(usual // 2, usual * 5 // 4)

    for side, size, batches in ((near(32), near(128), 300), (near(224), near(64), 40))[: 2 - settings.quick]:
        yield Work(
            "images", f"{size} of (3, {side}, {side})", size, batches, partial(_image, (3, side, side))
        )
    size, width = near(128), near(64)
    yield Work("dicts", f"{size} of 4 arrays, 3 scalars", size, 200, partial(_record, width))
    size, longest = near(64), near(512)
    yield Work(
        "tokens", f"{size} of up to {longest}", size, 300, partial(_tokens, longest), hc.Collator(pad=0)
    )


def _fields(batch: Any) -> list[Any]:
    return list(batch.values() if isinstance(batch, dict) else batch)


def _read(batch: Any) -> int:
    """A checksum that touches every cache line of the batch."""
    total = 0
    for tensor in _fields(batch):
        total += int(tensor.numpy().reshape(-1).view(np.uint8)[1::CACHE_LINE].sum(dtype=np.uint32))
    return total


def _epoch(samples: list[Any], work: Work, workers: int, collate: Callable[[Any], Any]) -> list[Any]:
    """The checksum of each batch, and the last batch itself."""
    loader = torch.utils.data.DataLoader(samples, work.batch_size, num_workers=workers, collate_fn=collate)
    checksums = [_read(last := batch) for batch in loader]
    return [np.array(checksums), *_fields(last)]


def cases(settings: Settings) -> Iterator[Case]:
    for work in _works(settings) if torch else ():
        repeats = work.batches // DISTINCT_BATCHES // (5 if settings.quick else 1)
        numbers = range(DISTINCT_BATCHES * work.batch_size)
        data = {backend: [work.sample(backend, i) for i in numbers] * repeats for backend in BACKENDS}
        peer = _torch_padded if work.group == "tokens" else torch.utils.data.default_collate
        nbytes = sum(getattr(part, "nbytes", 8) for sample in data["numpy"] for part in _fields(sample))
        for workers in (0, 1, 2):
            epochs = {backend: partial(_epoch, data[backend], work, workers) for backend in BACKENDS}
            contests = [
                Contest(backend, partial(epoch, work.ours), {"torch": partial(epoch, peer)})
                for backend, epoch in epochs.items()
            ]
            yield Case(work.group, f"{work.name}, {workers} workers", nbytes, contests)
