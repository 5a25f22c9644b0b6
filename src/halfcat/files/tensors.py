"""How the stored arrays of each key make up one tensor: by their recorded offsets, or by a rule."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from halfcat.core.shapes import Shape, joined_shape
from halfcat.errors import ShapeError
from halfcat.files import npy
from halfcat.files.elements import Element, written_as
from halfcat.files.inputs import Inputs
from halfcat.files.messages import argument, listed
from halfcat.files.placement import Placement, along, at_offsets, replaced, replicated
from halfcat.files.rules import Rule, RuleBook, share_length
from halfcat.files.stored import File, Stored


class Tensor(NamedTuple):
    """A whole tensor as it will be written. Keys whose arrays are alike share one of these."""

    how: str
    shape: Shape
    element: Element
    fortran: bool  # if all its arrays are, as for a result of np.concatenate
    placement: Placement  # of its arrays

    def stored(self, file: File, shape: Shape) -> Stored:
        """A part of it in an output, with no offset yet."""
        array = Stored(file, 0, shape, self.element)
        return array._replace(fortran=array.has_order) if self.fortran else array


def joined_element(key: str, shards: Sequence[Stored], target: Element | None) -> Element:
    """Shards must agree, except in byte order and the length of strings. Empty ones are ignored."""
    first, *others = [shard for shard in shards if 0 not in shard.shape] or shards[:1]
    element = written_as(first.element, target)
    for shard in others:
        if shard.element is first.element or (other := written_as(shard.element, target)) == element:
            continue
        if other.storage.kind != element.storage.kind or other.storage.kind not in "SU":
            advice = f"; {argument('dtype')} casts both, unless they are quantised or repeat each other"
            raise ValueError(
                f"{shard.label(key)} has dtype {shard.element.name}, but {first.element.name} is needed, "
                f"as in {first.file.name}{advice if other.is_floating and element.is_floating else ''}"
            )
        element = max(element, other, key=lambda text: text.storage.itemsize)
    return element


def _copies(key: str, shards: Sequence[Stored]) -> Placement:
    first = shards[0]
    for copy in shards:
        if (copy.shape, copy.element.name) != (first.shape, first.element.name):
            raise ShapeError(
                f"{copy.label(key)} is {copy.element.name} {copy.shape}, but its rule says that it is "
                f"the same as in {first.file.name}, which has {first.element.name} {first.shape}"
            )
    return replicated(first.shape, len(shards))


def _by_rule(key: str, shards: Sequence[Stored], rule: Rule, dim: int) -> Placement:
    shape = joined_shape([a.shape for a in shards], dim, stack=False, name=lambda i: shards[i].label(key))
    axis = dim % len(shape)
    lengths = [a.shape[axis] if len(a.shape) == len(shape) else 0 for a in shards]
    if not rule.has_units:
        for shard, length in zip(shards, lengths, strict=True) if len(rule.sections) > 1 else ():
            if shard.nbytes:
                rule.divide(length, shard.label(key))
        return along(shape, axis, rule.shares(lengths))
    owner = shards[0].label(key)
    units = share_length(rule.unit_shares(len(shards), 1, owner)[0])
    unit = lengths[0] // units
    for shard, length in zip(shards, lengths, strict=True):
        if length != unit * units:
            raise ShapeError(
                f"{shard.label(key)} has size {length} in dim {dim}, but by {rule} each of {len(shards)} "
                f"shards holds {units} units, all of one size"
            )
    shape = replaced(shape, axis, unit * sum(rule.sections))
    return along(shape, axis, rule.unit_shares(len(shards), unit, owner))


def _by_offsets(key: str, shards: Sequence[Stored], offsets: Sequence[Any]) -> Placement:
    first = shards[0]
    for shard, start in zip(shards, offsets, strict=True):
        if start is None:
            raise ValueError(f"{shard.label(key)} has no recorded offsets, but other shards of it have")
        if len(shard.shape) != len(first.shape):
            raise ShapeError(
                f"{shard.label(key)} has rank {len(shard.shape)}, "
                f"but rank {len(first.shape)} in {first.file.name}"
            )
    return at_offsets([shard.shape for shard in shards], offsets, repr(key))


def _tensor(
    key: str, shards: Sequence[Stored], rule: Rule | None, offsets: Sequence[Any], target: Element | None
) -> Tensor:
    if offsets:
        how, placement = "recorded offsets", _by_offsets(key, shards, offsets)
    elif rule and rule.dim is not None:
        how, placement = f"dim {rule.how}", _by_rule(key, shards, rule, rule.dim)
    else:
        how, placement = "same" if rule else "carried over", _copies(key, shards)
    if placement.repeats:  # which are compared bit for bit, and so need one dtype even if they are cast
        joined_element(key, shards, None)
    fortran = any(a.fortran for a in shards) and all(a.fortran for a in shards if a.has_order)
    shape = placement.shape if shards[0].shape else ()
    return Tensor(how, shape, joined_element(key, shards, target), fortran, placement)


def _recorded_offsets(inputs: Inputs, key: str, rule: Rule | None) -> tuple[Any, ...]:
    """Each shard's offsets, or () if a rule decides. Offsets that are all zero give way to a rule."""
    offsets = tuple([inputs.offsets.get(shard.file, {}).get(key) for shard in inputs.shards[key]])
    is_sharded = any(map(any, filter(None, offsets)))
    return offsets if is_sharded or (not rule and None not in offsets and len(offsets) > 1) else ()


def whole_tensors(inputs: Inputs, book: RuleBook) -> dict[str, Tensor]:
    tensors, alike, unruled = {}, dict[Any, Tensor](), []
    for key, shards in inputs.shards.items():
        rule = book.rule_for(key)
        if len(shards) == 1 and inputs.format is not npy:
            rule = None
        offsets = _recorded_offsets(inputs, key, rule) if inputs.offsets else ()
        if not rule and not offsets and len(shards) > 1:
            unruled.append(key)
            continue
        target = inputs.cast_target(key)
        signature = (rule, offsets, target, *[shard[2:] for shard in shards])
        if not (tensor := alike.get(signature)):
            tensor = alike[signature] = _tensor(key, shards, rule, offsets, target)
        tensors[key] = tensor
    if unruled:
        raise ValueError(
            f"no rule says how to join these keys, which are in several files: {listed(unruled)}; "
            f"give cat {argument('rules', ['GLOB=DIM'])} or {argument('rules', ['GLOB=same'])}"
        )
    return tensors
