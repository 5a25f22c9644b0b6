"""The flags that say what a copy builtin is asked for. CAT is none of them."""

CAT = 0
STACK = 1  # the pieces lack the table's axis
CUT = 2  # copy from the whole into the pieces; to ``describe``, the array is going to be written
FRESH = 4  # nobody has seen the memory that is written, so it overlaps nothing and has no version to bump
DETACHED = 8  # the caller records the gradients
DRY = 16  # plan, copy nothing, and describe the plan
BLANK = 32  # allocate the result and copy nothing
LEFT = 64  # pad before each piece, not after it
ALIKE = 128  # decline inputs of several dtypes, or of another than the fill's
FLAT = 256  # take each input as a vector, if it is row-major
PAD = 512  # with STACK: the pieces may differ in size
EAGER = 1024  # load the best kernel however small the call is
ROW_MAJOR = 2048  # the result is row-major, whatever the inputs' order
APPEND = 4096  # a cat fills its `out` from a given index on the axis, and need not reach the end
