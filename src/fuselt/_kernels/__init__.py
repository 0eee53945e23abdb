"""fuselt's CUDA sources, and their compilation by NVRTC."""
