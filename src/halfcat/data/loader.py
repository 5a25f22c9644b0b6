"""``Loader``."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, pairwise
from operator import index
from typing import Any, Literal

import numpy as np

from halfcat.batches.options import checked_options
from halfcat.batches.results import library
from halfcat.data.ahead import DiskWatch, read_in_turn
from halfcat.data.batcher import Batcher, casts_of
from halfcat.data.fields import Fields
from halfcat.data.order import network_for, shuffled
from halfcat.dispatch import untraced
from halfcat.kernels.gather.feistel import Network

#: Small batches are read several at a time, up to so many bytes and arrays. Trades calls against the cache.
GROUP_BYTES, GROUP_ARRAYS = 4 * 1024 * 1024, 512
STATE_VERSION = 1


def _at_least(least: int, value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return index(value)


def _drawn_seed(to: str) -> int:
    """From the generator that ``torch.manual_seed`` or ``np.random.seed`` sets."""
    if to == "torch":
        return int(library("torch").randint(2**62, (), device="cpu"))
    return int(np.random.randint(2**62, dtype=np.int64))


def _can_pin(to: str) -> bool:
    if to != "torch":
        raise ValueError("pin_memory is for tensors, but to='numpy' is given")
    if not (available := library("torch").accelerator.is_available()):
        warnings.warn("pin_memory=True has no effect without an accelerator", stacklevel=4)
    return available


def _pinned(shape: tuple[int, ...], dtype: Any) -> Any:
    return sys.modules["torch"].empty(shape, dtype=dtype, device="cpu", pin_memory=True)


class Loader:
    """Iterates over batches of rows, each read in one pass and without worker processes.

    ``fields`` is an array, tensor, ``Shards`` or ``Ragged``, or a dict or tuple of them; or a
    ``TensorDataset``, an Arrow table or a Hugging Face dataset. ``dtype`` casts the floating fields, or is a
    dict by name. ``pad``, ``side``, ``multiple``, ``mask``, ``pack`` and ``to`` are those of ``Collator``.
    Each iteration is an epoch, whose order ``seed`` fixes. Ranks get disjoint rows and as many batches.

    >>> tokens = hc.Ragged(np.array([4, 5, 6, 7, 8]), [0, 3, 4, 5])
    >>> for batch in hc.Loader({"ids": tokens, "label": np.array([1, 0, 1])}, 2, pad=0):
    ...     print(batch["ids"].tolist(), batch["label"])
    [[4, 5, 6], [7, 0, 0]] tensor([1, 0])
    [[8]] tensor([1])
    """

    @untraced
    def __init__(
        self,
        fields: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        dtype: Any = None,
        pad: Any = None,
        side: Literal["left", "right"] = "right",
        multiple: int = 1,
        mask: str | None = None,
        pack: bool = False,
        to: Literal["torch", "numpy"] = "torch",
        pin_memory: bool = False,
        rank: int = 0,
        world_size: int = 1,
        read_ahead: bool | None = None,
    ) -> None:
        self.batch_size = _at_least(1, batch_size, "batch_size")
        self.rank, self.world_size = _at_least(0, rank, "rank"), _at_least(1, world_size, "world_size")
        if rank >= world_size:
            raise ValueError(f"rank must be below world_size, which is {world_size}, not {rank}")
        options = checked_options(
            pad, side, multiple, None if isinstance(dtype, Mapping) else dtype, mask, pack, to
        )
        sources = Fields(fields)
        self._batcher = Batcher(sources, options, casts_of(sources, dtype))
        self._disk = DiskWatch(self._batcher.source_bytes, self._batcher.row_bytes)
        self.shuffle, self.drop_last, self.read_ahead = bool(shuffle), bool(drop_last), read_ahead
        self.pin_memory = pin_memory and _can_pin(to)
        if seed is None:  # ranks have to agree on it, and their generators may not
            seed = _drawn_seed(to) if shuffle and world_size == 1 else 0
        self.seed = index(seed)
        self._start_at(0, 0)

    def _start_at(self, epoch: int, batch: int) -> None:
        #: The epoch and batch where the next iteration starts, and those that a checkpoint resumes from.
        self._start, self._reached = (epoch, batch), [epoch, batch]

    def _share(self) -> tuple[int, int]:
        """This rank's number of rows, and every rank's number of batches."""
        fewest, extra = divmod(self._batcher.fields.length, self.world_size)
        if self.drop_last:
            return fewest - fewest % self.batch_size, fewest // self.batch_size
        # A rank without one of the extra rows may need a batch more, and takes its row from the one before.
        batches = -(-(fewest + (extra > 0)) // self.batch_size)
        return (fewest, fewest) if batches > fewest else (fewest + (self.rank < extra), batches)

    def __len__(self) -> int:
        return self._share()[1]

    def _groups(self, first: int) -> Iterator[tuple[int, int]]:
        """Ranges of this rank's rows, each of whole batches, from batch ``first`` on."""
        (rows, batches), size, batcher = self._share(), self.batch_size, self._batcher
        most = max(int(min(GROUP_BYTES // (batcher.row_bytes * size + 1), GROUP_ARRAYS // batcher.width)), 1)
        regular = batches - (rows == (batches - 1) * size)
        # A short first group tells early whether a large source is on a disk.
        opening = max(most // 16, 1) if batcher.source_bytes > GROUP_BYTES else most
        starts = chain([first], range(first + opening, regular, most), [regular])
        for start, end in pairwise(starts) if first < regular else ():
            yield start * size, min(end * size, rows - (batches - regular))
        if first <= regular < batches:
            yield rows - 1, rows

    @untraced
    def _read(self, network: Network | None, group: tuple[int, int]) -> Any:
        first, end = group
        places = self.rank + first * self.world_size, self.rank + end * self.world_size, self.world_size
        rows = shuffled(network, *places) if network else np.arange(*places)
        if (indices := self._batcher.fields.indices) is not None:
            rows = indices[rows]
        size, allocate = min(self.batch_size, len(rows)), _pinned if self.pin_memory else None
        with self._disk as should_request:
            return self._batcher(rows, size, allocate, should_request and self.shuffle)

    def _thread_setup(self) -> Callable[[], None]:
        """A new thread would pin memory on the first device, and make a context there."""
        if not self.pin_memory:
            return lambda: None
        accelerator = sys.modules["torch"].accelerator
        return partial(accelerator.set_device_index, accelerator.current_device_index())

    @untraced
    def __iter__(self) -> Iterator[Any]:
        epoch, first = self._start
        self._start, self._reached = (epoch + 1, 0), [epoch, first]
        network = network_for(self._batcher.fields.length, self.seed, epoch) if self.shuffle else None
        read, groups = partial(self._read, network), self._groups(first)
        ahead = False if self._batcher.requires_grad() else self.read_ahead  # no_grad is per thread
        return _counted(read_in_turn(read, groups, ahead, self._thread_setup()), self._reached)

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration that epoch. A state that has just been loaded keeps its place in it."""
        if _at_least(0, epoch, "epoch") != self._start[0] or self._reached[0] != epoch:
            self._start_at(index(epoch), 0)

    def _layout(self) -> dict[str, Any]:
        """What has to be the same for a place in an epoch to mean the same."""
        names = ("batch_size", "shuffle", "drop_last", "world_size")
        return {"rows": self._batcher.fields.length} | {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out. It is the same on every rank."""
        epoch, batch = self._reached
        return {"version": STATE_VERSION, "seed": self.seed, "epoch": epoch, "batch": batch, **self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from there, with the saved seed."""
        if state.get("version") != STATE_VERSION:
            raise ValueError(f"the state is of version {state.get('version')}, but {STATE_VERSION} is needed")
        seed, epoch, batch = index(state["seed"]), *(_at_least(0, state[x], x) for x in ("epoch", "batch"))
        for name, value in self._layout().items() if batch else ():
            if state[name] != value:
                raise ValueError(
                    f"the state is from within an epoch with {name}={state[name]}, but here it is {value}"
                )
        self.seed = seed
        self._start_at(epoch, batch)


def _counted(groups: Iterator[Any], reached: list[int]) -> Iterator[Any]:
    for batch in chain.from_iterable(groups):
        reached[1] += 1
        yield batch
    reached[:] = reached[0] + 1, 0
