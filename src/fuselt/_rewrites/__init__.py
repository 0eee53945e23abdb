"""Rewrites, each of which turns a problem into simpler problems and elementwise kernels.

Most of them take a callback, `plan`, which adds the launches for one of the simpler problems.
"Scratch" is the temporary GPU memory of one call.
"""
