"""Triton kernels. Each module also holds the plain torch form, which is the CPU path and the reference."""
