"""Turns Numba functions into machine code that loads without Numba. Knows nothing of arrays."""
