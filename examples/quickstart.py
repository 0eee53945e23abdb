"""A linear layer with its bias and ReLU in one call."""

import numpy as np

import fuselt

try:
    import cupy as xp

    xp.cuda.runtime.getDevice()
except (ImportError, RuntimeError):
    print("No GPU was found, so this runs on NumPy.")
    xp = np

generator = np.random.default_rng(0)
x = generator.normal(size=(256, 768)).astype(np.float16)
weight = generator.normal(size=(1024, 768), scale=768**-0.5).astype(np.float16)
bias = generator.normal(size=1024).astype(np.float16)
expected = np.maximum(x.astype(np.float64) @ weight.astype(np.float64).T + bias, 0)

x, weight, bias = xp.asarray(x), xp.asarray(weight), xp.asarray(bias)
y = fuselt.linear(x, weight, bias, activation="relu")

print(fuselt.explain(fuselt.linear, x, weight, bias, activation="relu"))
error = np.linalg.norm((y if xp is np else y.get()) - expected) / np.linalg.norm(expected)
print(f"Result: {y.shape} {y.dtype}, with a relative error of {error:.1e} against float64.")
assert error < 1e-3
