"""The native CPU kernels: Numba for the loops, and LLVM vectors for the products."""
