"""``UnreadSamples``: how a dataset lets a Collator read a whole batch at once."""

from collections import UserList
from functools import cached_property
from typing import Any, Protocol

from halfcat.batches.options import Options


class BatchReader(Protocol):
    def read_samples(self, indices: Any) -> list[Any]: ...

    def read_batch(self, indices: Any, options: Options) -> Any:
        """What a Collator makes of those samples, or None if it has to see them."""


class UnreadSamples(UserList[Any]):
    """A list of a dataset's samples, which are read when somebody looks at one.

    It passes for a list without being a subclass, whose items C code would read before they are there.
    """

    def __init__(self, reader: BatchReader, indices: Any) -> None:
        self.reader, self.indices = reader, indices

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return self.reader.read_samples(self.indices)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return list

    def collated(self, options: Options) -> Any:
        """The batch, or None. Samples that have been read may have been changed."""
        return None if "data" in self.__dict__ else self.reader.read_batch(self.indices, options)

    def __len__(self) -> int:
        return len(self.__dict__.get("data", self.indices))

    def __iter__(self) -> Any:
        return iter(self.data)

    def __copy__(self) -> Any:
        return list(self.data)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self.data,)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def listed(value: Any) -> Any:
            return value.data if type(value) is cls else value

        return function(*map(listed, args), **{name: listed(x) for name, x in (kwargs or {}).items()})
