"""Carries out a copy table on the CPU: chooses kernels, cuts it into tiles, and runs them."""
