"""``ArrayDataset``."""

import operator
from functools import cached_property, partial
from itertools import pairwise, repeat
from typing import Any

from halfcat.backends import backend_of_dtype
from halfcat.batches.fields import as_array
from halfcat.batches.options import Options
from halfcat.batches.results import allocate, worker_outbox
from halfcat.batches.unread import UnreadSamples
from halfcat.data.batcher import Batcher, casts_of, plain_column
from halfcat.data.fields import Fields, overrides_getitem
from halfcat.data.taking import take
from halfcat.dispatch import untraced
from halfcat.sources.checks import checked_rows
from halfcat.sources.columns import offsets_of
from halfcat.sources.gathering import Gather

#: Collators whose columns a dataset remembers.
KEPT_BATCHERS = 8


def _for_trainer(outbox: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    library = backend_of_dtype(dtype).name
    return allocate(shape, dtype, library, library, outbox)[0]


def _as_index(indices: Any) -> Any:
    """``as_array`` reads a list three times as fast as NumPy does."""
    return as_array(indices) if type(indices) is list else indices


class ArrayDataset:
    """A dataset for torch's DataLoader, from which ``collate`` or a ``Collator`` reads whole batches.

    ``fields`` is what ``Loader`` takes. Any other collate function gets the samples as usual.

    >>> dataset = hc.ArrayDataset({"x": np.eye(3, dtype=np.float16), "y": np.arange(3)})
    >>> next(iter(torch.utils.data.DataLoader(dataset, 2, collate_fn=hc.collate)))
    {'x': tensor([[1., 0., 0.],
            [0., 1., 0.]], dtype=torch.float16), 'y': tensor([0, 1])}
    """

    def __init__(self, fields: Any) -> None:
        self.fields = Fields(fields)
        self._batchers: dict[int, tuple[Options, Batcher | None]] = {}

    def __len__(self) -> int:
        return self.fields.length

    def __getitem__(self, index: Any) -> Any:
        """A sample; or for several indices, as a batch sampler gives them, those rows of each field."""
        if isinstance(index, slice | list | range) or getattr(index, "ndim", 0) > 0:
            rows = self.fields.rows(range(len(self))[index] if isinstance(index, slice) else index)
            return self.fields.rebuilt([None if x is None else take(x, rows) for x in self.fields.sources])
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"index {row} is out of range for {len(self)} rows")
        row = row if self.fields.indices is None else int(self.fields.indices[row])
        return self.fields.rebuilt(
            [None if source is None else source[row] for source in self.fields.sources]
        )

    @untraced
    def __getitems__(self, indices: Any) -> Any:
        is_overridden = type(self) is not ArrayDataset and overrides_getitem(self)
        # Checked now: a worker may read the samples as it pickles them, where an error would be lost.
        if is_overridden or (rows := checked_rows(_as_index(indices), len(self))).ndim != 1:
            return [self[index] for index in indices]
        return UnreadSamples(self, rows)

    @cached_property
    def _unbatched(self) -> Gather:
        columns = [plain_column(source) for source in self.fields.sources if source is not None]
        return Gather(columns, [column.dtype for column in columns])

    @untraced
    def read_samples(self, indices: Any) -> list[Any]:
        """The samples are views of one new array for each field."""
        rows, parts = self.fields.rows(indices), []
        for column, (values,) in zip(self._unbatched.columns, self._unbatched(rows, len(rows)), strict=True):
            if column.offsets is not None:
                values = [values[a:b] for a, b in pairwise(offsets_of(column.lengths(rows)).tolist())]
            parts.append(values)
        return list(
            self.fields.each_rebuilt(
                [repeat(None) if x is None else parts.pop(0) for x in self.fields.sources]
            )
        )

    def _batcher(self, options: Options) -> Batcher | None:
        batchers = self._batchers
        if (known := batchers.get(id(options))) is None:
            try:
                known = options, Batcher(self.fields, options, casts_of(self.fields, options.style.dtype))
            except (TypeError, ValueError):  # what is wrong with the whole dataset may not be with a batch
                known = options, None
            self._batchers = (batchers if len(batchers) < KEPT_BATCHERS else {}) | {id(options): known}
        return known[1]

    @untraced
    def read_batch(self, indices: Any, options: Options) -> Any:
        """What a Collator with these options makes of the samples, or None if it has to see them."""
        batcher, outbox = self._batcher(options), worker_outbox()
        if batcher is None or not len(indices):
            return None
        if outbox and batcher.requires_grad():
            return None
        rows = self.fields.rows(_as_index(indices))
        (batch,) = batcher(rows, len(rows), partial(_for_trainer, outbox) if outbox else None)
        return list(batch) if type(batch) is tuple else batch

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_unbatched"} | {"_batchers": {}}
