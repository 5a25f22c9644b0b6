"""``collate`` and ``Collator``."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from halfcat.batches.options import TARGETS, TOKENS, Options, check_packable, checked_options, masked_field
from halfcat.batches.unread import UnreadSamples
from halfcat.batches.walk import Walk, column_of, has_own_join_for_arrays, holds_numbers
from halfcat.dispatch import untraced
from halfcat.errors import ShapeError

PICKLE_VERSION = 1


def _is_finished(batch: Any) -> bool:
    """Whether it is a mapping that holds arrays, as a dataset that reads whole batches returns."""
    return isinstance(batch, Mapping) and any(hasattr(x, "shape") or _is_finished(x) for x in batch.values())


def _named_samples(samples: Sequence[Any], option: str) -> Sequence[Mapping[Any, Any]]:
    """Samples that are bare sequences are taken to be tokens."""
    if isinstance(samples[0], Mapping):
        return samples
    if hasattr(samples[0], "shape") or holds_numbers(samples[0]):
        return [{TOKENS: sample} for sample in samples]
    raise TypeError(
        f"{option} needs samples that are mappings or sequences of tokens, not {type(samples[0])}"
    )


def _packed(samples: Sequence[Mapping[Any, Any]], options: Options) -> dict[str, Any]:
    from halfcat.batches import tokens  # which `import halfcat` need not wait for

    check_packable(samples[0])
    names = [TOKENS] if samples[0].get(TARGETS) is None else [TOKENS, TARGETS]
    return tokens.pack({name: column_of(samples, (name,)) for name in names}, options.style.to)


def _masked(samples: Sequence[Mapping[Any, Any]], options: Options, mask: str) -> Any:
    from halfcat.batches import tokens

    walk, style = Walk(options), options.style
    batch = walk.field(samples, style, ())
    if batch.get(mask) is None:
        padded = (name for name in batch if walk.fills.get(name, style.fill) is not None)
        name = masked_field((name for name in padded if getattr(batch[name], "ndim", 0) > 1), mask)
        batch[mask] = tokens.mask_for(column_of(samples, (name,)), batch[name], style)
    return batch


class Collator:
    """A ``collate_fn`` with options. It can be pickled.

    ``pad`` is the fill for every field of arrays or lists of numbers, or a mapping from the names of the
    fields to pad to their fills. ``side`` and ``multiple`` are those of ``pad_stack``. ``mask`` names a field
    to add, which is 0 in the padding. ``pack=True`` joins the samples' ``input_ids`` into one sequence, as
    transformers' ``DataCollatorWithFlattening`` does. ``dtype`` casts the floating fields in the same pass.
    With ``to="numpy"`` the batch holds arrays, and torch is not needed.

    >>> collator = hc.Collator(pad={"ids": -1}, to="numpy")
    >>> collator([{"ids": [4, 5, 6], "label": 1}, {"ids": [7], "label": 0}])
    {'ids': array([[ 4,  5,  6],
           [ 7, -1, -1]]), 'label': array([1, 0])}
    """

    __module__ = "halfcat"  # the path that pickles name

    def __init__(
        self,
        *,
        pad: Any = None,
        side: Literal["left", "right"] = "right",
        multiple: int = 1,
        dtype: Any = None,
        to: Literal["torch", "numpy"] = "torch",
        mask: str | None = None,
        pack: bool = False,
    ) -> None:
        self._options = checked_options(pad, side, multiple, dtype, mask, pack, to)

    @untraced
    def __call__(self, batch: Sequence[Any]) -> Any:
        options = self._options
        if type(batch) is UnreadSamples:
            by_samples = options.style.to == "torch" and has_own_join_for_arrays()
            if not by_samples and (whole := batch.collated(options)) is not None:
                return whole
        elif type(batch) is not list and isinstance(batch, Mapping | str):
            if options == Options() and _is_finished(batch):
                return batch
            raise TypeError(f"the batch must be a sequence of samples, not a {type(batch).__name__}")
        if not len(batch):
            raise ShapeError("the batch has no samples")
        samples = batch if type(batch) is tuple else list(batch)
        if options.pack:
            return _packed(_named_samples(samples, "pack"), options)
        if options.mask:
            return _masked(_named_samples(samples, "mask"), options, options.mask)
        return Walk(options).field(samples, options.style, ())

    def _arguments(self) -> dict[str, Any]:
        (fill, side, multiple, dtype, to), fills, mask, pack = self._options
        pad = fill if fills is None else fills
        arguments = {"pad": pad, "side": side, "multiple": multiple, "dtype": dtype, "to": to}
        return arguments | {name: value for name, value in (("mask", mask), ("pack", pack)) if value}

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if name != "_options"}
        return {"version": PICKLE_VERSION, "arguments": self._arguments(), "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_style" in state:  # from 0.2.0
            options = Options(state.pop("_style"), state.pop("_fills") or None)
            vars(self).update(state, _options=options)
        elif state["version"] > PICKLE_VERSION:
            raise ValueError(f"this Collator was pickled by a newer halfcat, in format {state['version']}")
        else:
            Collator.__init__(self, **state["arguments"])
            vars(self).update(state["attributes"])

    def __repr__(self) -> str:
        return f"Collator({', '.join(f'{name}={value!r}' for name, value in self._arguments().items())})"


_PLAIN = Collator()


def collate(batch: Sequence[Any]) -> Any:
    """Make a batch of tensors from a list of samples, in place of torch's ``default_collate``.

    >>> hc.collate([(np.ones(2, np.float16), 3), (np.zeros(2, np.float16), 4)])
    [tensor([[1., 1.],
            [0., 0.]], dtype=torch.float16), tensor([3, 4])]
    """
    return _PLAIN(batch)
