"""Finds a job's input files, reads their headers, and makes the checks that every call shares."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from halfcat.core.shapes import Shape
from halfcat.errors import ShapeError
from halfcat.files import checkpoint, npy
from halfcat.files.elements import Casting, Element
from halfcat.files.messages import argument, listed
from halfcat.files.models import check_index, resolve
from halfcat.files.names import missing_shard, ordered
from halfcat.files.quantized import quantized_keys
from halfcat.files.ranks import check_ranks, take_offsets
from halfcat.files.rules import RuleBook, matches
from halfcat.files.stored import Contents, File, Stored, regular_status

PathLike = str | os.PathLike[str]

_FORMATS = {module.SUFFIX: module for module in (npy, checkpoint)}


def _format_of(name: str) -> ModuleType:
    if (suffix := Path(name).suffix.lower()) not in _FORMATS:
        os.stat(name)
        raise ValueError(f"{name} is not a {' or '.join(_FORMATS)} file, a model folder or an index")
    return _FORMATS[suffix]


class Inputs:
    """The arrays in ``paths``, by key. One path by itself, not in a sequence, may be one shard of many."""

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        casting: Casting,
        order: str | None = None,
        *,
        allow_missing: bool = False,
    ) -> None:
        if isinstance(paths, set | frozenset):
            raise TypeError(f"the inputs must be a sequence of paths, not a {type(paths).__name__}")
        is_alone = isinstance(paths, str | bytes | os.PathLike)
        sequence: Any = [paths] if is_alone else paths
        if not (given := ordered(list(map(os.fsdecode, sequence)), order)):
            raise ShapeError("there are no inputs: a join needs at least one")
        self.casting, self.models = casting, [resolve(name) for name in given]
        self.format = _format_of(self.models[0].names[0])
        self.files: dict[File, os.stat_result] = {}
        self.shards: dict[str, list[Stored]] = defaultdict(list)
        #: For the files that record it, where each of their arrays starts in its whole tensor.
        self.offsets: dict[File, dict[str, Shape]] = {}
        self.metadata: dict[str, str] = {}
        self.warnings: list[str] = []
        self._disputed: set[str] = set()

        missing = missing_shard(
            [name for model in self.models if not model.shard_index for name in model.names]
        )
        if missing and not allow_missing and not (is_alone and self.models[0].folder is None):
            raise ValueError(
                f"{missing} is missing from the inputs: add it, or {argument('allow_missing', True)}"
            )
        for model in self.models:
            contents = {name: self._read(name) for name in model.names}
            if index := model.shard_index:
                self.files[File(index.name, index.name)] = os.stat(index.name)
                self.warnings += check_index(index, contents)
        if not allow_missing:
            self.warnings += check_ranks(file.name for file in self.offsets)
        self._kept = self._kept_keys(complete=not missing) if casting.target else set()

    def require_format(self, name: str) -> None:
        if not name.lower().endswith(self.format.SUFFIX):
            raise ValueError(f"{name} must be a {self.format.SUFFIX} file, as the first input is")

    def joining_rules(self) -> RuleBook:
        """For calls that take one input: a folder of .npy files is their join on dim 0."""
        return RuleBook((), 0 if self.format is npy and len(self.files) > 1 else None)

    def cast_target(self, key: str) -> Element | None:
        return None if key in self._kept else self.casting.target

    def metadata_warnings(self) -> list[str]:
        disputed = sorted(self._disputed)
        return [f"the inputs differ in metadata {listed(disputed)}: the first is kept"] if disputed else []

    def _read(self, name: str) -> Contents:
        file = File(name, name)
        status = self.files[file] = regular_status(name)
        self.require_format(name)
        contents = self.format.read(file, status.st_size)
        if self.format is npy:
            contents.arrays[npy.KEY] = self._labelled(contents.arrays[npy.KEY])
        elif offsets := take_offsets(name, contents):
            self.offsets[file] = offsets
        for key, array in contents.arrays.items():
            self.shards[key].append(array)
        for key, text in contents.metadata.items():
            if self.metadata.setdefault(key, text) != text:
                self._disputed.add(key)
        return contents

    def _labelled(self, array: Stored) -> Stored:
        """The array of a .npy file, with the dtype that the caller has stated for raw bytes."""
        element = self.casting.read_as(array.element, array.file.name)
        if self.casting.target and array.nbytes and not element.is_floating:
            raise ValueError(
                f"{array.file.name} has dtype {element.name}, "
                f"but {argument('dtype')} casts floating values only"
            )
        return array if element is array.element else array._replace(element=element)

    def _kept_keys(self, *, complete: bool) -> set[str]:
        elements = {key: arrays[0].element for key, arrays in self.shards.items()}
        kept = set() if self.format is npy else quantized_keys(elements, complete=complete)
        for glob in self.casting.keep:
            if not (found := [key for key in elements if matches(key, glob)]):
                self.warnings.append(f"{argument('keep', [glob])} matches no tensor")
            kept.update(found)
        return kept
