"""The copy kernels. Each takes the address of a ``CopyBlock`` and returns the flags of its casts.

Source and target never overlap, so a ragged end is finished by repeating a full step that ends on it.
No kernel touches a byte outside the span of the elements that it copies, and none writes between them.
"""
