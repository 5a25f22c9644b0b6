"""The options that ``Collator`` and ``Loader`` share, and the conventions of batches of tokens."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from numbers import Number
from operator import index
from typing import Any, Literal, NamedTuple

import numpy as np

from halfcat.batches.fields import Style
from halfcat.batches.results import dtype_in, is_floating, name_of
from halfcat.kernels.gather.state import BOUNDS, LABELS, LONGEST, PACKED, POSITIONS
from halfcat.padding import check_padding

TOKENS, TARGETS = "input_ids", "labels"
#: The label that torch's losses ignore.
IGNORED = -100
#: The keys of a packed batch, as transformers names them, and what each holds.
PACKED_ROLES = {
    TOKENS: PACKED,
    TARGETS: LABELS,
    "position_ids": POSITIONS,
    "cu_seq_lens_q": BOUNDS,
    "cu_seq_lens_k": BOUNDS,
    "max_length_q": LONGEST,
    "max_length_k": LONGEST,
}
#: By the end of a field's name, the fills that models expect of it. The first match counts.
_CONVENTIONS = {
    ("labels", "label_ids"): (IGNORED,),
    ("attention_mask", "loss_mask", "completion_mask", "assistant_masks"): (0,),
    ("token_type_ids", "position_ids"): (0,),
    ("special_tokens_mask",): (1,),
    ("_mask", "_masks"): (0, 1),
}


def is_number(value: Any) -> bool:
    return isinstance(value, Number | np.generic) and not isinstance(value, str | bytes)


@lru_cache(maxsize=1024)
def _usual_fills(name: Any) -> tuple[int, ...]:
    return next((fills for ends, fills in _CONVENTIONS.items() if str(name).endswith(ends)), ())


def convention_error(name: Any, fill: Any) -> ValueError | None:
    """Why a fill that was given for many fields must not pad this one, if that is so."""
    usual = _usual_fills(name)
    if not usual or fill in usual:
        return None
    return ValueError(
        f"field {name!r} would be padded with {fill!r}, where models expect {usual[0]}: "
        f"give each field its fill, as in pad={{{TOKENS!r}: {fill!r}, {name!r}: {usual[0]}}}"
    )


def masked_field(padded: Iterable[Any], mask: str) -> Any:
    """Which of the padded fields the mask describes."""
    names = list(padded)
    if not names:
        raise ValueError(f"mask={mask!r} describes a padded field, but pad applies to none")
    return TOKENS if TOKENS in names else names[0]


def check_packable(names: Iterable[Any]) -> None:
    if TOKENS not in (names := list(names)):
        raise ValueError(f"pack=True needs a field {TOKENS!r}, but the fields are {names}")


def check_packed(batch: dict[str, Any]) -> dict[str, Any]:
    if not batch["max_length_q"]:
        raise ValueError(f"pack=True cannot make a batch whose {TOKENS!r} are all empty")
    return batch


class Options(NamedTuple):
    style: Style = Style()  # of a field that `fills` does not name
    fills: dict[Any, Any] | None = None
    mask: str | None = None
    pack: bool = False


def checked_options(
    pad: Any,
    side: Literal["left", "right"],
    multiple: int,
    dtype: Any,
    mask: str | None,
    pack: bool,
    to: str,
) -> Options:
    if to not in ("torch", "numpy"):
        raise ValueError(f"to must be 'torch' or 'numpy', not {to!r}")
    check_padding(side, multiple)
    if not isinstance(mask, str | None):
        raise TypeError(f"mask is the name of the field to add, such as 'attention_mask', not {mask!r}")
    if pack and (pad is not None or mask is not None):
        raise ValueError("pack=True leaves no padding, so it goes with neither pad nor mask")
    if pad is None and (side, multiple, mask) != ("right", 1, None):
        raise ValueError("side, multiple and mask apply to padded fields, but pad is not given")
    if dtype is not None:
        dtype = name_of(dtype_in(to, dtype))
        if not is_floating(dtype):
            raise TypeError(f"dtype is for the floating fields, so it must be floating, not {dtype}")
    fills, everywhere = (dict(pad), None) if isinstance(pad, Mapping) else (None, pad)
    for name, fill in (fills or {}).items():
        if fill is None:
            raise TypeError(f"pad has a fill of None for field {name!r}, but a number is needed")
    if not all(fill is None or is_number(fill) for fill in (everywhere, *(fills or {}).values())):
        raise TypeError(f"pad must be a number or a mapping from field names to numbers, not {pad!r}")
    return Options(Style(everywhere, side, index(multiple), dtype, to), fills, mask, bool(pack))


def fills_of(options: Options) -> dict[Any, Any]:
    """A mask that the samples have already is kept, and padded with 0."""
    return ({options.mask: 0} if options.mask else {}) | (options.fills or {})
