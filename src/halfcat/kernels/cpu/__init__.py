"""Carries out a copy table on the CPU: kernels, threads and recycled memory. Knows no backend."""
