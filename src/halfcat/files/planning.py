"""From headers and rules to a checked job. Nothing here reads a tensor or writes a byte."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from halfcat.core.shapes import Shape, checked_axis, checked_sizes, split_sizes
from halfcat.errors import ShapeError
from halfcat.files import folders, npy
from halfcat.files.inputs import Inputs
from halfcat.files.job import Job, Step, lay_out
from halfcat.files.messages import argument, listed
from halfcat.files.names import numbered
from halfcat.files.placement import Placement, Shares, along, replaced, replicated
from halfcat.files.rules import Rule, RuleBook, share_length
from halfcat.files.stored import File
from halfcat.files.tensors import Tensor, whole_tensors

Sizes = int | Sequence[int]


def _whole_steps(inputs: Inputs, tensors: Mapping[str, Tensor], files: Mapping[str, File]) -> list[Step]:
    """Steps that write each tensor, uncut, to its file."""
    placed = cache(replicated)
    return [
        Step(key, t.how, inputs.shards[key], t.placement, [t.stored(files[key], t.shape)], placed(t.shape, 1))
        for key, t in tensors.items()
    ]


def plan_cat(inputs: Inputs, output: str, book: RuleBook, max_shard_size: int | str | None) -> Job:
    tensors = whole_tensors(inputs, book)
    warnings = [*inputs.warnings, *book.unused(), *inputs.metadata_warnings()]
    if inputs.format is not npy and folders.is_folder_name(output):
        files = folders.shard_files(inputs, output, tensors, max_shard_size)
        return folders.folder_job(inputs, output, _whole_steps(inputs, tensors, files), warnings)
    file = File(output, output)
    steps = _whole_steps(inputs, tensors, dict.fromkeys(tensors, file))
    if max_shard_size is not None:
        raise ValueError(
            f"{argument('max_shard_size')} is for a folder of .safetensors files, not for {output}"
        )
    return Job(inputs, steps, lay_out(inputs, steps, [file], inputs.metadata), warnings)


def _shares(owner: str, extent: int, rule: Rule, parts: int | None, sizes: Sizes) -> Shares:
    if rule.has_units:
        if parts is None:
            raise ValueError(
                f"the {rule} makes equal parts: give {argument('parts')}, not {argument('sizes')}"
            )
        return rule.unit_shares(parts, rule.divide(extent, owner), owner)
    if parts is not None:
        each, longer = divmod(rule.divide(extent, owner), parts)
        return rule.shares([(each + (i < longer)) * sum(rule.sections) for i in range(parts)])
    try:
        lengths = split_sizes(extent, sizes) if isinstance(sizes, int) else checked_sizes(sizes, extent)
    except ShapeError as error:
        raise ShapeError(f"{owner}: {error}") from None
    for i, length in enumerate(lengths):
        rule.divide(length, f"part {i} of {owner}")
    return rule.shares(lengths)


def _cuts(
    inputs: Inputs,
    tensors: Mapping[str, Tensor],
    rules: Mapping[str, Rule | None],
    parts: int | None,
    sizes: Sizes,
) -> dict[str, tuple[list[Shape], Placement]]:
    """The shapes and placement of the parts of each tensor whose rule has a dim."""
    cuts, alike = {}, dict[Any, tuple[list[Shape], Placement]]()
    for key, rule in rules.items():
        if rule and rule.dim is not None:
            shape = tensors[key].shape
            if (rule, shape) not in alike:
                owner = inputs.shards[key][0].label(key)
                axis = checked_axis(rule.dim, len(shape), owner)
                shares = _shares(owner, shape[axis], rule, parts, sizes)
                shapes = [replaced(shape, axis, share_length(ranges)) for ranges in shares]
                alike[rule, shape] = shapes, along(shape, axis, shares)
            cuts[key] = alike[rule, shape]
    return cuts


def plan_split(inputs: Inputs, pattern: str, parts: int | None, sizes: Sizes, book: RuleBook) -> Job:
    tensors = whole_tensors(inputs, inputs.joining_rules())
    rules = {key: book.rule_for(key) for key in tensors}
    if not (cuts := _cuts(inputs, tensors, rules, parts, sizes)):
        raise ValueError(
            f"no rule says how to cut any key: {listed(list(tensors))}; "
            f"add {argument('rules', ['GLOB=DIM'])} or {argument('dim')}"
        )
    counts = {len(shapes): key for key, (shapes, _) in cuts.items()}
    if len(counts) > 1:
        found = ", ".join(f"{count} for {key!r}" for count, key in counts.items())
        raise ShapeError(f"{argument('sizes', sizes)} gives different numbers of parts: {found}")
    (count,) = counts
    if not count:
        raise ShapeError(f"{argument('sizes')} lists no sizes")
    files = [File(part, part) for part in (numbered(pattern, i) for i in range(count))]

    steps, placed = [], cache(replicated)
    for key, tensor in tensors.items():
        if (rule := rules[key]) and key in cuts:
            how, (shapes, cut) = f"dim {rule.how}", cuts[key]
        else:
            how, copies = ("same", count) if rule else ("first part only", 1)
            shapes, cut = [tensor.shape] * copies, placed(tensor.shape, copies)
        targets = list(map(tensor.stored, files, shapes))
        steps.append(Step(key, how, inputs.shards[key], tensor.placement, targets, cut))
    warnings = [*inputs.warnings, *book.unused(), *inputs.metadata_warnings()]
    if unruled := [key for key, rule in rules.items() if rule is None]:
        warnings.append(f"keys with no rule go to {files[0].name} only: {listed(unruled)}")
    if os.path.exists(stale := numbered(pattern, count)):
        warnings.append(f"{stale} fits the pattern but is not one of these {count} parts")
    return Job(inputs, steps, lay_out(inputs, steps, files, inputs.metadata), warnings)
