"""Fit a SIREN, a network of sines that maps a pixel's position to its colour, to a photograph.

The photograph is scikit-learn's china.jpg, cropped and reduced. It is by danielbuechele
(https://www.flickr.com/photos/danielbuechele/6061409035/), under CC BY 2.0
(https://creativecommons.org/licenses/by/2.0/).
"""

import math
from functools import partial
from itertools import pairwise
from typing import Any

import _common as common
import numpy as np
from _common import to_host, xp
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from threadpoolctl import threadpool_limits
from tqdm import trange

import fuselt

SIDE, WIDTHS, FREQUENCY = 96, (2, 64, 64, 64, 3), 30.0
EPOCHS, BATCH, RATE = 50, 384, 1e-3
TIMED_BATCHES = (BATCH, 512 * 512) if common.ON_GPU else (BATCH,)
CREDIT = "Photograph: danielbuechele on Flickr, cropped; creativecommons.org/licenses/by/2.0"


@fuselt.activation
def sine(z, frequency):
    return np.sin(frequency * z)  # mlp_vjp derives the cosine


class Adam:
    """Moves one array, in place, against its gradients."""

    def __init__(self, array: Any):
        self.array, self.steps = array, 0
        self.mean, self.square = xp.zeros_like(array), xp.zeros_like(array)

    def step(self, gradient: Any, rate: float) -> None:
        self.steps += 1
        self.mean += 0.1 * (gradient - self.mean)
        self.square += 0.01 * (gradient * gradient - self.square)
        rate *= math.sqrt(1 - 0.99**self.steps) / (1 - 0.9**self.steps)  # as both began at 0
        self.array -= rate * self.mean / (xp.sqrt(self.square) + 1e-8)


class Siren:
    """Layers of sines, and then a plain one."""

    def __init__(self, generator: np.random.Generator):
        self.weights, self.biases = [], []
        for inputs, outputs in pairwise(WIDTHS):
            # The first layer spans many periods, and the others keep the spread of their input.
            bound = math.sqrt(6 / inputs) / FREQUENCY if self.weights else 1 / inputs
            weight = generator.uniform(-bound, bound, (outputs, inputs)).astype(np.float32)
            bias = generator.uniform(-bound, bound, outputs).astype(np.float32)
            self.weights.append(xp.asarray(weight))
            self.biases.append(xp.asarray(bias))
        self.optimisers = [Adam(array) for array in (*self.weights, *self.biases)]

    def draw(self, x: Any) -> Any:
        """Return the colours at the positions `x`."""
        return fuselt.mlp(x, self.weights, self.biases, activation=sine(FREQUENCY))

    def gradients(self, x: Any, colours: Any) -> list[Any]:
        """Return the mean squared error's gradients for the weights, and then for the biases."""
        y, backward = fuselt.mlp_vjp(x, self.weights, self.biases, activation=sine(FREQUENCY))
        gradients = backward((y - colours) * (2 / y.size), needs=("weight", "bias"))
        return [*gradients.weight, *gradients.bias]

    def plain_gradients(self, x: Any, colours: Any) -> list[Any]:
        """Return the same gradients without fuselt."""
        inputs, phases = [x], []
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            phases.append(FREQUENCY * (inputs[-1] @ weight.T + bias))
            inputs.append(xp.sin(phases[-1]))
        y = inputs[-1] @ self.weights[-1].T + self.biases[-1]
        dzs = [(y - colours) * (2 / y.size)]
        for weight, phase in zip(self.weights[:0:-1], phases[::-1], strict=True):
            dzs.insert(0, (dzs[0] @ (FREQUENCY * weight)) * xp.cos(phase))
        dweights = [dz.T @ each for dz, each in zip(dzs, inputs, strict=True)]
        return dweights + [dz.sum(axis=0) for dz in dzs]

    def step(self, x: Any, colours: Any, rate: float) -> None:
        for optimiser, gradient in zip(self.optimisers, self.gradients(x, colours), strict=True):
            optimiser.step(gradient, rate)


def compare_speed(pixels: int) -> None:
    """Check the gradients of one batch against the plain ones, and print the time of each."""
    network = Siren(np.random.default_rng(0))
    x, colours = (xp.asarray(common.normal(pixels, n, scale=0.5)) for n in (WIDTHS[0], WIDTHS[-1]))
    ours, plain = (partial(way, x, colours) for way in (network.gradients, network.plain_gradients))
    for gradient, expected in zip(ours(), plain(), strict=True):
        assert common.relative_error(gradient, to_host(expected)) < 1e-3
    us, plain_us = (common.microseconds(call, repeats=5) for call in (ours, plain))
    print(
        f"The gradients of {pixels:,} pixels take {us:,.0f} us with fuselt and {plain_us:,.0f} us "
        f"in plain {'CuPy' if common.ON_GPU else 'NumPy'}: {plain_us / us:.2f}x the speed"
    )


def fit(image: np.ndarray) -> np.ndarray:
    """Train a SIREN on the image, and return what it draws."""
    axis = np.linspace(-1, 1, SIDE, dtype=np.float32)
    positions = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    colours = image.reshape(-1, 3) - 0.5
    generator = np.random.default_rng(0)
    network = Siren(generator)
    for epoch in trange(EPOCHS, unit="epoch"):
        order, rate = generator.permutation(len(positions)), RATE * (1 - epoch / EPOCHS)
        x, y = xp.asarray(positions[order]), xp.asarray(colours[order])
        for start in range(0, len(x), BATCH):
            network.step(x[start : start + BATCH], y[start : start + BATCH], rate)
    drawn = network.draw(xp.asarray(positions))
    return np.clip(to_host(drawn) + 0.5, 0, 1).reshape(image.shape)


def main() -> None:
    folder = common.chart_folder(__doc__)
    common.say_where()

    crop = load_sample_image("china.jpg")[: 4 * SIDE, : 4 * SIDE]
    image = crop.reshape(SIDE, 4, SIDE, 4, 3).mean(axis=(1, 3), dtype=np.float32) / 255
    with threadpool_limits(1):  # on a busy CPU, threads make such small products far slower
        fitted = fit(image)
        for pixels in TIMED_BATCHES:
            compare_speed(pixels)
    psnr = -10 * math.log10(np.mean((fitted - image) ** 2))
    print(f"The fit of {SIDE}x{SIDE} pixels has a PSNR of {psnr:.1f} dB")
    assert psnr >= 28

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    pictures = {"photograph": image, f"SIREN: {psnr:.1f} dB": fitted}
    for axes, (title, picture) in zip(figure.subplots(1, 2), pictures.items(), strict=True):
        axes.imshow(picture)
        axes.set(title=title, xticks=[], yticks=[])
    figure.supxlabel(CREDIT, fontsize="x-small")
    common.save_chart(figure, folder / "siren.png")


if __name__ == "__main__":
    main()
