"""Train an MLP on scikit-learn's digits with linear_vjp, in float32 and in mixed precision.

The digits are by E. Alpaydin and C. Kaynak (1998), under CC BY 4.0; kmeans.py has the links.
"""

from itertools import pairwise
from typing import Any

import _common as common
import numpy as np
from _common import to_host, xp
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from tqdm import trange

import fuselt

WIDTHS, ACTIVATIONS = (64, 256, 128, 10), ("gelu", "gelu", None)
EPOCHS, BATCH, RATE, MOMENTUM = 30, 64, 0.1, 0.9
SMOOTHING = 0.1  # of the labels, against overfitting so few images
LOSS_SCALE = 128.0  # keeps small float16 gradients from vanishing


class Network:
    """Float32 weights and gradients, with the passes in `dtype`."""

    def __init__(self, initial: list[np.ndarray], dtype: Any):
        self.dtype = dtype
        self.parameters = [xp.array(array) for array in initial]  # weight, bias, weight, ...
        self.gradients = [xp.zeros(array.shape, np.float32) for array in initial]
        self.velocities = [xp.zeros(array.shape, np.float32) for array in initial]

    def forward(self, x: Any) -> tuple[Any, list[Any]]:
        """Return the probabilities of the ten digits, and each layer's backward function."""
        copies = [array.astype(self.dtype, copy=False) for array in self.parameters]
        backwards = []
        for weight, bias, activation in zip(copies[::2], copies[1::2], ACTIVATIONS, strict=True):
            x, backward = fuselt.linear_vjp(x, weight, bias, activation=activation)
            backwards.append(backward)
        x = x.astype(np.float32, copy=False)
        odds = xp.exp(x - x.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True), backwards

    def step(self, x: Any, targets: Any) -> None:
        probabilities, backwards = self.forward(x)
        dy = ((probabilities - targets) * (LOSS_SCALE / len(x))).astype(self.dtype, copy=False)
        for index in reversed(range(len(backwards))):
            dy = backwards[index](
                dy,
                needs=("x", "weight", "bias") if index else ("weight", "bias"),
                dweight=self.gradients[2 * index],
                dbias=self.gradients[2 * index + 1],
                param_scale=RATE / LOSS_SCALE,
            ).x
        for index, gradient in enumerate(self.gradients):
            self.velocities[index] = self.velocities[index] * MOMENTUM - gradient
            self.parameters[index] += self.velocities[index]


def train(network: Network, images: np.ndarray, labels: np.ndarray, name: str) -> list[float]:
    """Return the loss on the training images after each epoch."""
    images = images.astype(network.dtype)
    targets = np.eye(10, dtype=np.float32)[labels] * (1 - SMOOTHING) + SMOOTHING / 10
    generator, losses = np.random.default_rng(0), []
    for _ in (progress := trange(EPOCHS, desc=name, unit="epoch")):
        order = generator.permutation(len(images))
        x, y = xp.asarray(images[order]), xp.asarray(targets[order])
        for start in range(0, len(x) - BATCH + 1, BATCH):
            network.step(x[start : start + BATCH], y[start : start + BATCH])
        logs = np.log(to_host(network.forward(x)[0]))
        losses.append(float(-(targets[order] * logs).sum(axis=1).mean()))
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def main() -> None:
    folder = common.chart_folder(__doc__)
    common.say_where()

    images, labels = load_digits(return_X_y=True)
    images = images / 8 - 1
    held_out = np.random.default_rng(0).permutation(len(images)) < len(images) // 4
    initial = []
    for inputs, outputs in pairwise(WIDTHS):
        initial += [
            common.normal(outputs, inputs, scale=inputs**-0.5),
            np.zeros(outputs, "float32"),
        ]

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, dtype, line in (("float32", np.float32, "-"), ("mixed precision", np.float16, "--")):
        network = Network(initial, dtype)
        losses = train(network, images[~held_out], labels[~held_out], name)
        probabilities, _ = network.forward(xp.asarray(images[held_out].astype(dtype)))
        accuracy = np.mean(to_host(probabilities).argmax(axis=1) == labels[held_out])
        print(f"{name}: {accuracy:.1%} of {held_out.sum()} held-out digits are right")
        assert accuracy >= 0.97
        axes.plot(range(1, EPOCHS + 1), losses, line, label=f"{name}: {accuracy:.1%} held out")
    axes.set(xlabel="epoch", ylabel="training cross-entropy, against smoothed labels")
    axes.legend()
    common.save_chart(figure, folder / "digits_loss.png")


if __name__ == "__main__":
    main()
