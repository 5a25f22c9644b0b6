"""Why the kernels decline a call. A builtin returns one of these integers in place of a result.

A negative status is ``~slot``: the operation's own kernel in that slot has to be loaded.
"""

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
COMPILING = 15
NOT_LOADED = 16
#: This and above: the key of a copy kernel that has to be loaded.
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
    MODE_ACTIVE: "a torch mode, transform or trace is active",
    TINY: "the call is tiny, and no kernel is loaded for a tiny call",
    UNAVAILABLE: "the kernels are unavailable",
    NO_MEMORY: "the result could not be allocated",
    ON_DEVICE: "on a CUDA device, the kernels take such a call only with delegate=False",
    COMPILING: "its kernel is not compiled yet",
}

#: Below this many bytes a call is not worth loading or compiling anything.
TINY_BYTES = 32 * 1024
#: What NumPy or torch spends on each input, as the bytes it would copy in that time.
INPUT_BYTES = 256
