"""The copy table: strided copies between pieces and a whole that they tile along one axis.

A join copies pieces into the whole and a cut copies the whole into pieces. Neighbouring pieces of
one geometry share a ``PieceLayout``, so the work for each further piece is four words. Strides are in bytes.
"""

from ctypes import POINTER, Structure, c_int64, sizeof

#: Higher ranks go to NumPy or torch. Trades stack space against nothing that occurs in practice.
MAX_RANK = 32
#: A layout's axes: one more for ``stack``, and one of size 1 that stands in where a kernel needs an axis.
AXES = MAX_RANK + 2

# A dtype code is one integer: its width in bytes, its kind, and the backend's own number for it.
WIDTH_MASK, KIND_SHIFT, KIND_MASK, NUMBER_SHIFT = 0xFF, 8, 0x7, 16
#: The kinds that kernels cast among. Any other type is OPAQUE: moved, never read.
OPAQUE, UINT8, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT32, INT64 = range(8)
KIND_NAMES = dict(enumerate(("uint8", "float16", "bfloat16", "float32", "float64", "int32", "int64"), UINT8))
KIND_WIDTHS = dict(enumerate((1, 2, 2, 4, 8, 4, 8), UINT8))


def encode_dtype(name: str, width: int, number: int) -> int:
    kind = next((kind for kind, known in KIND_NAMES.items() if known == name), OPAQUE)
    return width | kind << KIND_SHIFT | number << NUMBER_SHIFT


def words(*names: str) -> tuple[tuple[str, type[c_int64]], ...]:
    """Struct fields of one int64 each."""
    return tuple((name, c_int64) for name in names)


class Dim(Structure):
    _fields_ = words("size", "stride")


class PieceLayout(Structure):
    """The geometry of one or more pieces. In a table, it is cut short after the axes in use.

    On the table's axis, ``size`` is that of the layout's first piece, and the others differ from it only
    if it is above 1. An axis of size 1 has stride 0. Off that axis a layout has the whole's sizes, except
    in a padded table, where a piece and its fills are boxes that share one ``start``.
    """

    _fields_ = (
        *words("dtype_code"),
        *words("offset"),  # bytes from the start of the piece's slice of the whole to the piece
        # For the device that carries out the table: its kernels, and the two axes that they loop over.
        *words("kernel", "gather", "scatter", "rows", "cols"),
        ("dims", Dim * AXES),
    )


class Piece(Structure):
    """A piece with at least one element, covering ``extent`` indices of the axis from ``start``."""

    _fields_ = (*words("address", "start", "extent"), ("layout", POINTER(PieceLayout)))


class Table(Structure):
    _fields_ = (
        *words("rank", "axis"),
        *words("cut"),  # nonzero to copy from the whole into the pieces
        *words("count"),
        ("pieces", POINTER(Piece)),
        # Layouts lie `layout_bytes` apart, from the address `layouts` up to `layouts_end`.
        *words("layouts", "layouts_end", "layout_bytes"),
        # Of all inputs, skipped ones too: a bit for each kind, and the dtype code if there is just one.
        *words("kinds", "dtype_code"),
        *words("order"),  # the bits of `View.order` that all inputs have
        *words("fill"),  # in a padded table, the address that its fills copy from; otherwise 0
        *words("multiple"),  # in a padded table, what the pieces' first axis is rounded up to
        *words("regime"),  # for the device that carries out the table: what kind of call this is
        *words("address"),
        ("whole", PieceLayout),
    )


class View(Structure):
    """An array as its backend describes it. ``strides`` count units of ``unit`` bytes."""

    _fields_ = (
        *words("address", "dtype_code", "rank", "unit"),
        *words("order"),  # the backend's flags for the memory order
        ("sizes", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
    )


LAYOUT_HEADER_BYTES, DIM_BYTES, PIECE_BYTES = PieceLayout.dims.offset, sizeof(Dim), sizeof(Piece)
