"""Carries out a copy table on a CUDA device, with Triton. Knows no backend."""
