"""Compiled: the LLVM vector instructions that kernels are written in, for any vector width."""
