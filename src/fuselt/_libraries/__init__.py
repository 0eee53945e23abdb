"""CuPy, the driver and the CUDA libraries. They are first touched by a call, never at import."""
