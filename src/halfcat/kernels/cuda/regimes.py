"""The kinds of call on a CUDA device, and which of them go to the kernels by default."""

#: A call belongs to the first regime that fits it.
REGIMES = {
    "padded": "pieces are padded",
    "cast": "a piece is cast",
    "narrow": "the pieces are narrow on the innermost axis",
    "transposed": "a piece's memory order is not the whole's",
    "high rank": "the rank is above 4",
    "many": "there are more than 128 pieces",
    "strided": "a piece is sliced or broadcast",
    "unaligned": "the rows of a piece are not aligned to 16 bytes",
    "plain": "the pieces are few, contiguous and aligned",
}
PADDED, CAST, NARROW, TRANSPOSED, HIGH_RANK, MANY, STRIDED, UNALIGNED, PLAIN = range(len(REGIMES))
#: The highest rank and the most inputs that torch joins in one launch.
BATCHED_RANK, BATCHED_PIECES = 4, 128

# The regimes that go to the kernels by default, each with the least size of the whole in bytes, as in
# {NARROW: 4 << 20}. Enter one only when tests/cuda has passed on a GPU and `halfcat bench --device cuda`
# has shown it to win from that size. None has been measured.
DEFAULT_JOINS: dict[int, int] = {}
DEFAULT_CUTS: dict[int, int] = {}
