"""The fused engine: Numba kernels over views of a stock MLP policy's weights, on the CPU."""
