"""Who does the arithmetic: eager torch for every policy, or fused Numba kernels for stock MLPs on the CPU."""
