"""Fused NVFP4 CUDA kernels for llama.cpp, with a harness that proves them right."""

__version__ = "0.1.0"
