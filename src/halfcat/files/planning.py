"""From headers and rules to a checked plan. Nothing here reads a tensor or writes a byte."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from halfcat.core.shapes import Shape, checked_axis, checked_sizes, joined_shape, piece_shape, split_sizes
from halfcat.errors import ShapeError
from halfcat.files import checkpoint, npy
from halfcat.files.elements import Casting, Element
from halfcat.files.names import numbered
from halfcat.files.rules import Rule, RuleBook
from halfcat.files.staging import Output
from halfcat.files.stored import Contents, File, Stored
from halfcat.files.tiles import Transfer

_FORMATS = {module.SUFFIX: module for module in (npy, checkpoint)}
#: The most keys that one message lists.
_LISTED_KEYS = 24


@dataclass
class Step:
    """What happens to one tensor."""

    key: str
    how: str
    sources: Sequence[Stored]
    targets: Sequence[Stored]
    axis: int | None = None  # None if every array is the whole tensor
    sections: Shape = (1,)


@dataclass
class Job:
    format: ModuleType
    casting: Casting
    inputs: dict[File, os.stat_result] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def read(self, name: str) -> Contents:
        file = File(name, name)
        status = self.inputs[file] = os.stat(name)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{name} is not a regular file")
        self.require_format(name)
        contents = self.format.read(file, status.st_size)
        for key, array in contents.arrays.items() if self.format is npy else ():
            element = self.casting.read_as(array.element, name)
            if self.casting.target and array.nbytes and not element.is_floating:
                raise ValueError(f"{name} has dtype {element.name}, but --dtype casts floating values only")
            if element is not array.element:
                contents.arrays[key] = array._replace(element=element)
        return contents

    def require_format(self, name: str) -> None:
        if not name.lower().endswith(self.format.SUFFIX):
            raise ValueError(f"{name} must be a {self.format.SUFFIX} file, as the first input is")

    def lay_out(self, files: Sequence[File], metadata: dict[str, str]) -> None:
        """Give each output its header, and each step's targets their offsets."""
        arrays: dict[File, dict[str, Stored]] = {file: {} for file in files}
        for step in self.steps:
            for target in step.targets:
                arrays[target.file][step.key] = target
        offsets = {}
        for file, held in arrays.items():
            self.require_format(file.name)
            header, offsets[file] = self.format.lay_out(Contents(held, metadata))
            self.outputs.append(Output(file, header, len(header) + sum(a.nbytes for a in held.values())))
        for step in self.steps:
            step.targets = [Stored(a.file, offsets[a.file][step.key], *a[2:]) for a in step.targets]

    def comparisons(self) -> list[Transfer]:
        """Each further copy of a replicated tensor, to be held against the first."""
        replicated = (step for step in self.steps if step.axis is None and step.sources[0].nbytes)
        return [Transfer(s.key, [copy], s.sources[:1], 0) for s in replicated for copy in s.sources[1:]]

    def transfers(self) -> list[Transfer]:
        found = []
        for step in self.steps:
            if step.axis is None:
                found += [Transfer(step.key, step.sources[:1], [t], 0) for t in step.targets if t.nbytes]
            elif any(target.nbytes for target in step.targets):
                found.append(Transfer(step.key, step.sources, step.targets, step.axis, step.sections))
        return found


def format_of(name: str) -> ModuleType:
    if (suffix := Path(name).suffix.lower()) not in _FORMATS:
        os.stat(name)
        raise ValueError(f"{name} is not a {' or '.join(_FORMATS)} file")
    return _FORMATS[suffix]


def label(key: str, array: Stored) -> str:
    return f"{key!r} in {array.file.name}" if key else array.file.name


def _listed(keys: Sequence[str]) -> str:
    """The keys, or where there are many, globs for them with the layer numbers left open."""
    if len(keys) > _LISTED_KEYS:
        keys = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", key) for key in keys))
    more = f" and {len(keys) - _LISTED_KEYS} more" if len(keys) > _LISTED_KEYS else ""
    return ", ".join(map(repr, keys[:_LISTED_KEYS])) + more


def _joined_element(key: str, shards: Sequence[Stored], casting: Casting) -> Element:
    """Shards must agree, except in byte order and the length of strings. Empty ones have no say."""
    first, *others = [shard for shard in shards if 0 not in shard.shape] or shards[:1]
    element = casting.written_as(first.element)
    for shard in others:
        if shard.element is first.element or (other := casting.written_as(shard.element)) == element:
            continue
        if other.storage.kind != element.storage.kind or other.storage.kind not in "SU":
            advice = "; add --dtype to cast both" if other.is_floating and element.is_floating else ""
            raise ValueError(
                f"{label(key, shard)} has dtype {shard.element.name}, but {first.element.name} is needed, "
                f"as in {first.file.name}{advice}"
            )
        element = max(element, other, key=lambda text: text.storage.itemsize)
    return element


def _target(file: File, shape: Shape, element: Element, sources: Sequence[Stored]) -> Stored:
    """It is in Fortran order if all its sources are, as a result of ``np.concatenate`` is."""
    target = Stored(file, 0, shape, element)
    fortran = any(a.fortran for a in sources) and all(a.fortran for a in sources if a.has_order)
    return target._replace(fortran=target.has_order) if fortran else target


def _join(key: str, shards: list[Stored], rule: Rule | None, output: File, casting: Casting) -> Step:
    first = shards[0]
    if rule is None or rule.dim is None:
        for copy in shards:
            if (copy.shape, copy.element.name) != (first.shape, first.element.name):
                raise ShapeError(
                    f"{label(key, copy)} is {copy.element.name} {copy.shape}, but its rule says that it is "
                    f"the same as in {first.file.name}, which has {first.element.name} {first.shape}"
                )
        target = _target(output, first.shape, casting.written_as(first.element), [first])
        return Step(key, "same" if rule else "carried over", shards, [target])
    shape = joined_shape(
        [a.shape for a in shards], rule.dim, stack=False, name=lambda i: label(key, shards[i])
    )
    axis = rule.dim % len(shape)
    for shard in shards if len(rule.sections) > 1 else ():
        if shard.nbytes:
            rule.units(shard.shape[axis], label(key, shard))
    target = _target(output, shape, _joined_element(key, shards, casting), shards)
    return Step(key, f"dim {rule.how}", shards, [target], axis, rule.sections)


def plan_cat(names: Sequence[str], output_name: str, book: RuleBook, casting: Casting) -> Job:
    job, output = Job(format_of(names[0]), casting), File(output_name, output_name)
    shards: dict[str, list[Stored]] = defaultdict(list)
    metadata: dict[str, str] = {}
    disputed = set()
    for contents in map(job.read, names):
        for key, array in contents.arrays.items():
            shards[key].append(array)
        disputed |= {key for key, text in contents.metadata.items() if metadata.setdefault(key, text) != text}
    rules = {key: book.rule_for(key) for key in shards}
    if unruled := [key for key, rule in rules.items() if rule is None and len(shards[key]) > 1]:
        raise ValueError(
            f"no rule says how to join these keys, which are in several files: {_listed(unruled)}; "
            "add --rule 'GLOB=DIM' or --rule 'GLOB=same'"
        )
    for key, arrays in shards.items():
        rule = rules[key] if len(arrays) > 1 or job.format is npy else None
        job.steps.append(_join(key, arrays, rule, output, casting))
    job.lay_out([output], metadata)
    job.warnings += book.unused()
    if disputed:
        job.warnings.append(f"the inputs differ in metadata {_listed(sorted(disputed))}: the first is kept")
    return job


def _part_sizes(owner: str, extent: int, rule: Rule, parts: int | None, sizes: int | Sequence[int]) -> Shape:
    if parts is not None:
        each, longer = divmod(rule.units(extent, owner), parts)
        return tuple((each + (i < longer)) * sum(rule.sections) for i in range(parts))
    try:
        lengths = split_sizes(extent, sizes) if isinstance(sizes, int) else checked_sizes(sizes, extent)
    except ShapeError as error:
        raise ShapeError(f"{owner}: {error}") from None
    for i, length in enumerate(lengths):
        rule.units(length, f"part {i} of {owner}")
    return lengths


def plan_split(
    name: str, pattern: str, parts: int | None, sizes: int | Sequence[int], book: RuleBook, casting: Casting
) -> Job:
    job = Job(format_of(name), casting)
    arrays, metadata = job.read(name)
    rules = {key: book.rule_for(key) for key in arrays}
    cuts: dict[str, tuple[int, Shape]] = {}
    for key, rule in rules.items():
        if rule and rule.dim is not None:
            owner, shape = label(key, arrays[key]), arrays[key].shape
            axis = checked_axis(rule.dim, len(shape), owner)
            cuts[key] = axis, _part_sizes(owner, shape[axis], rule, parts, sizes)
    if not cuts:
        raise ValueError(
            f"no rule says how to cut any key of {name}: {_listed(list(arrays))}; "
            "add --rule 'GLOB=DIM' or --dim"
        )
    counts = {len(lengths): key for key, (_, lengths) in cuts.items()}
    if len(counts) > 1:
        found = ", ".join(f"{count} for {key!r}" for count, key in counts.items())
        raise ShapeError(f"--sizes {sizes} gives different numbers of parts: {found}")
    (count,) = counts
    if not count:
        raise ShapeError("--sizes lists no sizes")
    files = [File(part, part) for part in (numbered(pattern, i) for i in range(count))]

    for key, array in arrays.items():
        rule, element = rules[key], casting.written_as(array.element)
        if rule and key in cuts:
            axis, lengths = cuts[key]
            shapes = [piece_shape(array.shape, axis, length, drop=False) for length in lengths]
            step = Step(key, f"dim {rule.how}", [array], [], axis, rule.sections)
        else:
            shapes = [array.shape] * (count if rule else 1)
            step = Step(key, "same" if rule else "first part only", [array], [])
        step.targets = [_target(f, shape, element, [array]) for f, shape in zip(files, shapes, strict=False)]
        job.steps.append(step)
    job.lay_out(files, metadata)
    job.warnings += book.unused()
    if unruled := [key for key, rule in rules.items() if rule is None]:
        job.warnings.append(f"keys with no rule go to {files[0].name} only: {_listed(unruled)}")
    if os.path.exists(stale := numbered(pattern, count)):
        job.warnings.append(f"{stale} fits the pattern but is not one of these {count} parts")
    return job
