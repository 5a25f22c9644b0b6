"""Why compiled code declines a call. It returns one of these integers in place of a result."""

OK = 0
FAILED = 1  # a Python exception is set
UNSUPPORTED = 2
SHAPE_MISMATCH = 3
UNSUPPORTED_DTYPE = 4
UNSUPPORTED_CAST = 5
EMPTY = 6
UNSUPPORTED_OUT = 7
OVERLAP = 8
REQUIRES_GRAD = 9
MODE_ACTIVE = 10
TINY = 11
UNAVAILABLE = 12
NO_MEMORY = 13
ON_DEVICE = 14
#: This and above: the key of a kernel that has to be loaded before the call is made again.
KERNEL = 1 << 8

REASONS = {
    UNSUPPORTED: "an argument is not a plain array that the kernels can read, on the device of the others",
    SHAPE_MISMATCH: "the shapes do not fit together",
    UNSUPPORTED_DTYPE: "the kernels do not move this dtype",
    UNSUPPORTED_CAST: "the kernels do not make this cast",
    EMPTY: "there is nothing to copy",
    UNSUPPORTED_OUT: "out is not a plain, writable array of the result's shape",
    OVERLAP: "out shares memory with an input",
    REQUIRES_GRAD: "it records gradients, which at this size costs more than the kernels save",
    MODE_ACTIVE: "a torch mode, transform, trace or autocast is active",
    TINY: "the call is tiny, and no kernel is loaded for a tiny call",
    UNAVAILABLE: "the kernels do not run on this platform or with this build of the backend",
    NO_MEMORY: "the result could not be allocated",
    ON_DEVICE: "on a CUDA device, the kernels take such a call only with delegate=False",
}

# What is asked for: CAT, or a sum of the others.
CAT = 0
STACK = 1  # the pieces lack the table's axis
CUT = 2
FRESH = 4  # nobody else has seen the pieces of this cut
DETACHED = 8  # the caller records the gradients
DRY = 16  # plan, copy nothing, and describe the plan
BLANK = 32  # allocate the result and copy nothing
LEFT = 64  # pad before each piece, not after it
ALIKE = 128  # decline inputs of several dtypes, or of another than the fill's
FLAT = 256  # take each input as a vector, if it is row-major
# With STACK, the pieces may differ in size. Multiply it by what their first axis is rounded up to.
PAD = 512

#: Below this many bytes a call does not repay loading or compiling anything.
TINY_BYTES = 32 * 1024
#: What the backend spends on each input, as the bytes it would copy in that time.
INPUT_BYTES = 256
