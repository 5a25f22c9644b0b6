"""What Python shares with the compiled ``hooks``. Importing this module does not import torch."""

from ctypes import Structure, c_int64
from typing import NamedTuple

from halfcat.core.table import words
from halfcat.kernels.observation import COPY, JOIN
from halfcat.runtime.state import Atomic


class Operator(NamedTuple):
    """One of aten's operators that halfcat has a kernel for."""

    name: str
    overload: str
    hook: str
    kind: int
    #: Whether it returns a new tensor, and so takes the address of that as its first argument.
    allocates: bool
    #: The C++ function that calls it. The symbol spells out the argument types that the hook relies on.
    symbol: str


_TENSOR_LIST = "RKN3c108IListRefINS_6TensorEEE"
#: ``stack``, ``clone``, ``contiguous``, ``reshape``, ``to``, ``repeat`` and assignment all end in these.
OPERATORS = (
    Operator("cat", "", "cat", JOIN, True, f"_ZN2at4_ops3cat4callE{_TENSOR_LIST}l"),
    Operator("cat", "out", "cat_out", JOIN, False, f"_ZN2at4_ops7cat_out4callE{_TENSOR_LIST}lRS4_"),
    Operator("copy_", "", "copy", COPY, False, "_ZN2at4_ops5copy_4callERNS_6TensorERKS2_b"),
)
#: What the hooks use of torch besides ``internals.FUNCTIONS``, under the names that they know it by.
SYMBOLS = {
    "is_profiling_memory": "_ZN3c1022memoryProfilingEnabledEv",
    "undefined": "_ZN3c1019UndefinedTensorImpl10_singletonE",
}
#: ``Hooks.wanted`` once the thread that loads a kernel has reached Python. It stays so if loading fails.
LOADING = 1


class AllocatorState(Structure):
    _fields_ = (
        *words("original_allocate", "original_delete", "delete"),
        *words("secret"),  # random, so that no data of the program's is taken for the mark of a block
    )


class Hooks(Structure):
    _fields_ = (
        # For each operator, torch's kernel and the functor that is its first argument.
        ("originals", c_int64 * len(OPERATORS)),
        ("functors", c_int64 * len(OPERATORS)),
        # A Python function and a C function that load a copy kernel by its key; 0 once the process exits.
        *words("load_now", "load_in_thread"),
        ("wanted", Atomic),  # 0, the key for which a thread is starting, or LOADING
    )
