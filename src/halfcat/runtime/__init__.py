"""Threads and recycled memory for the kernels. ``control`` sets up the compiled ``threads`` and ``pool``."""
