"""The kernel benchmark: single NVFP4 products, beside stock's kernels and cuBLAS."""
