"""Where torch keeps a tensor's fields. ``internals`` finds them; the compiler reads this without torch."""

from typing import NamedTuple

#: Where a Python tensor holds its ``at::Tensor``, whose address is the shim's handle.
HANDLE_OFFSET = object.__basicsize__
#: Up to this rank, sizes and strides lie in the TensorImpl itself.
INLINE_RANK = 5


class Offsets(NamedTuple):
    """Positions count words. The key sets are those of plain CPU tensors."""

    key_set: int  # in a TensorImpl
    storage: int
    rank: int  # the sizes follow, and then the strides; or, above INLINE_RANK, the address of both
    offset: int
    dtype: int  # in the word's first two bytes
    data: int  # in a StorageImpl
    deleter: int
    context: int
    nbytes: int
    normal_keys: int
    inference_keys: int
    cuda_key: int  # the bit that CUDA tensors have and CPU tensors lack
