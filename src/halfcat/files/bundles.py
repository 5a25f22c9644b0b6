"""Small tensors, copied many at a time, so that neighbours in a file share one read, cast and write."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from halfcat.files.elements import Element
from halfcat.files.job import Step
from halfcat.files.scratch import ScratchBuffers, difference, refuse_overflow
from halfcat.files.stored import Stored, byte_range

#: A tensor whose sources and targets together have more bytes than this is copied in tiles, which cost
#: more Python and fewer copies in memory.
SMALL_BYTES = 512 << 10
#: A bundle of this size stays in the CPU's cache. Smaller ones cost more system calls.
BUNDLE_BYTES = 2 << 20


@dataclass(slots=True)
class Bundle:
    """Steps whose sources all have one dtype, and whose targets all have one."""

    source: Element
    target: Element
    steps: list[Step] = field(default_factory=list)
    room: int = 0  # the bytes of their sources and targets
    nbytes: int = 0  # of their targets


def bundled(steps: Iterable[Step]) -> tuple[list[Bundle], list[Step]]:
    """Bundles of the small steps, and the other steps."""
    bundles, large, filling = [], [], dict[tuple[Element, Element], Bundle]()
    for step in steps:
        source, target = elements = step.sources[0].element, step.targets[0].element
        sizes = [math.prod(array.shape) for array in step.sources if array.element == source]
        written = sum([math.prod(array.shape) for array in step.targets]) * target.storage.itemsize
        moved = written + sum(sizes) * source.storage.itemsize
        if moved > SMALL_BYTES or len(sizes) < len(step.sources):
            large.append(step)
        elif written:
            if not (bundle := filling.get(elements)) or bundle.room >= BUNDLE_BYTES:
                bundles.append(bundle := Bundle(source, target))
                filling[elements] = bundle
            bundle.steps.append(step)
            bundle.room += moved
            bundle.nbytes += written
    return bundles, large


class _Packed:
    """Arrays of one dtype in a buffer, end to end in the order in which they lie in their files."""

    def __init__(self, arrays: Sequence[Stored], buffer: np.ndarray) -> None:
        self.arrays, self.starts = arrays, [0] * len(arrays)
        itemsize, places = arrays[0].element.storage.itemsize, [id(a.file) << 64 | a.offset for a in arrays]
        runs, at, end = [], 0, None
        for i in sorted(range(len(arrays)), key=places.__getitem__):
            if places[i] != end:
                runs.append((arrays[i], at * itemsize))
            size = math.prod(arrays[i].shape)
            self.starts[i], at, end = at, at + size, places[i] + size * itemsize
        self.content = buffer[: at * itemsize]
        stops = [*(start for _, start in runs[1:]), len(self.content)]
        #: Each range of a file that holds some of the arrays, and its bytes in the buffer.
        self.ranges = [
            (byte_range(first.file, first.offset, stop - start), buffer[start:stop])
            for (first, start), stop in zip(runs, stops, strict=True)
            if stop > start
        ]

    def views(self, content: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
        """Each array, in ``self.content`` or in a cast of it."""
        itemsize = dtype.itemsize
        return [
            np.ndarray(a.shape or 1, dtype, content, start * itemsize, None, "F" if a.fortran else "C")
            for a, start in zip(self.arrays, self.starts, strict=True)
        ]


def _check(bundle: Bundle, views: list[np.ndarray], *, overflow: bool) -> None:
    """Compare the repeats among the sources, and if ``overflow``, look for a value that the cast loses."""
    at = 0
    for step in bundle.steps:
        sources = views[at : (at := at + len(step.sources))]
        for first, copy in step.joined.repeats:
            if (
                sources[copy.array][copy.in_array()].tobytes()
                != sources[first.array][first.in_array()].tobytes()
            ):
                raise difference(step.key, step.sources[copy.array], step.sources[first.array])
        for array, raw in zip(step.sources, sources, strict=True) if overflow else ():
            refuse_overflow(step.key, array, raw, bundle.target)


def _read(bundle: Bundle, buffers: ScratchBuffers) -> list[np.ndarray]:
    """The sources of all the steps, as raw values of the targets' dtype."""
    packed = _Packed([array for step in bundle.steps for array in step.sources], buffers.spare)
    for stored, content in packed.ranges:
        stored.read((0,), content)
    values = cast = packed.content.view(bundle.source.raw())
    overflow = False
    if bundle.source != bundle.target:
        cast = np.empty(len(values), bundle.target.raw())
        overflow = buffers.cast(values, bundle.source, cast, bundle.target)
    if overflow or any(step.joined.repeats for step in bundle.steps):
        _check(bundle, packed.views(packed.content, values.dtype), overflow=overflow)
    return packed.views(cast.view(np.uint8), bundle.target.raw())


def _rearrange(
    step: Step, sources: list[np.ndarray], targets: list[np.ndarray], buffers: ScratchBuffers
) -> None:
    if len(sources) == 1 and len(targets) > 1:
        whole = sources[0]
    else:
        whole = targets[0] if len(targets) == 1 else np.empty(step.cut.shape, targets[0].dtype)
        for axis, place, boxes in step.joined.indices:
            buffers.join([sources[array][part] for array, part in boxes], axis, whole[place])
    if len(targets) > 1:
        ((axis, _, boxes),) = step.cut.indices
        buffers.cut(whole, axis, [targets[array][part] for array, part in boxes])
        for _, copy in step.cut.repeats:
            targets[copy.array][copy.in_array()] = whole[copy.in_whole()]


def copy_bundle(bundle: Bundle, buffers: ScratchBuffers) -> None:
    packed = _Packed([array for step in bundle.steps for array in step.targets], buffers.main)
    sources, targets = _read(bundle, buffers), packed.views(packed.content, bundle.target.raw())
    i = k = 0
    for step in bundle.steps:
        own = sources[i : (i := i + len(step.sources))], targets[k : (k := k + len(step.targets))]
        _rearrange(step, *own, buffers)
    for stored, content in packed.ranges:
        stored.write((0,), content)
