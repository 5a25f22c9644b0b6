"""The flags and structs that Python and the compiled math code share."""

from ctypes import Structure, c_int64

from halfcat.core.table import words

#: The bits of a float64 below its 13 leading ones, which are two more than a half has. Rounding them away
#: to odd gives a float32 on the same side of every tie, so a cast by way of float32 then rounds only once.
DROPPED_BITS = (1 << 40) - 1

# The flags of an operation. Each builtin reads only its own, so their bits may coincide.
#: ``pointwise``: a Python number counts at its float64 value, and is not rounded to the half type first.
EXACT_NUMBERS = 1
SCALED = 2  # the third argument is `alpha`, a number
BOUNDS = 4  # the second and third arguments may be None, for minus and plus infinity
BOOLEAN = 8  # of the result
SLOW = 16  # an element costs several additions, so threads pay sooner
PRODUCT = 32  # see `estimates.find_shortcut`; in ``merge``, multiply the two tensors
HALF_RESULT = 64  # one input is a float64 array, and the result is a half all the same
QUOTIENT = 128  # see `estimates.find_shortcut`
#: ``reduction``: the inputs are two vectors.
TWO_VECTORS = 1
MATVEC = 2  # the inputs are a matrix and at most MAX_VECTORS float32 vectors
MOMENTS = 4  # each result has two totals, and the last argument is `correction`
MAX_VECTORS = 64
#: ``topk``: the least values are the best.
SMALLEST = 1
NAN_LAST = 2  # NaN is worse than any number, where otherwise it is better
MAX_CANDIDATES = 1 << 32  # the longest axis whose indices fit a key
#: ``nearest``: the metrics, by their numbers.
METRICS = ("cosine", "dot", "euclidean")
COSINE, DOT, EUCLIDEAN = range(3)
#: For integers of one byte, the largest of a vector; for two bytes, its norm. No product can then overflow.
LIMITS = {1: 127, 2: 32000}
#: The longest vectors for which that holds, and for which float32 sums of the integers are close enough.
MAX_LENGTHS = {1: 1 << 16, 2: 1 << 22}
#: Vectors whose norm is above this or below its inverse are not screened, lest float32 overflow or underflow.
SAFE_MAGNITUDE = 2.0**40
NAN_RANK = 1 - 2**31
#: The registers that come before the integers of a register's worth of queries: two of int32, two of float32.
QUERY_TERMS = ("slack", "sum", "error", "scale")
#: ``indexed``: read from the indexed places, where other operations write to them.
GATHERS = 1
ACCUMULATES = 2
ON_SLICES = 4  # the index is a vector that names whole slices
TAKES_NUMBER = 8  # the source may be a Python number; on slices, it is one value
WRAPS = 16  # a negative index counts from the end
#: ``coordinates``: one of these.
CHECK, COPY, LOCATE, GROUP, MATCH, SEARCH = range(1, 7)

# An operation has a kernel for each half type and each variant.
VARIANTS, HALF_KINDS = 15, 2
#: ``pointwise``: which input is wider than a half (1, 2, or 0 for none), plus one of these. That input is a
#: number, a number that has a shortcut, or an array, where the name gives its type and the result's.
WIDE_NUMBER, SHORTCUT, FLOAT32_TO_FLOAT32, FLOAT32_TO_HALF, FLOAT64_TO_HALF = range(0, VARIANTS, 3)
#: ``topk`` and ``nearest``.
OF_HALVES, OF_FLOAT32 = range(2)
#: ``indexed`` has all but SORTED_COLUMN, and ``merge`` the two that sort.
COPY_INPUT, MOVE, SORTED_ROWS, SORTED_COLUMN, DENSE_TOTALS = range(5)


class Kernel(Structure):
    """The functions of one unit, in the order that it lists them. ``main`` is 0 until it is loaded."""

    _fields_ = words("main", "second", "third")


class OperationInfo(Structure):
    """A kernel's slot is ``variant * HALF_KINDS + kind - FLOAT16``. A builtin asks for it with ``~slot``."""

    _fields_ = (*words("flags"), ("kernels", Kernel * (VARIANTS * HALF_KINDS)))


class Search(Structure):
    """The state of ``nearest`` from one call to the next."""

    _fields_ = (
        *words("metric", "k", "count", "length"),  # there are `count` queries of `length` elements
        *words("tolerance"),  # float32 bits: a bound on the relative rounding error of the screen
        # Addresses, each with an entry for each query: its float64 values, its heap, the lock of that,
        # the float32 that a row's bound has to reach, and a little less than its squared norm.
        *words("queries", "heaps", "locks", "floors", "squares"),
        *words("first", "width", "screen"),  # the first row's index; the integers' bytes, and their address
        # From the builtin: the queries in a register, whether `width` may be 1, and the pairs it scored.
        *words("lanes", "has_bytes"),
        ("scored", c_int64 * 1),
        *words("address", "row_step", "rows", "row_bytes", "panel", "task_rows", "status"),  # for its tasks
    )


class BackendCalls(Structure):
    """A backend, for code that is compiled once for both."""

    _fields_ = (
        *words("blocked", "describe", "create", "finish"),  # as in `backends.natives.Natives`
        *words("int64", "bool"),  # dtype codes
        *words("dtype_codes"),  # the dict of codes by the backend's dtypes
        ("has_scalars", c_int64),  # a new result of rank 0 is returned as a scalar
    )
