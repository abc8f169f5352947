"""Building blocks for numba kernels: decorators, the on-disk cache, intrinsics and a hash index."""
