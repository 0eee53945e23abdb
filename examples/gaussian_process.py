"""Fit a Gaussian process by conjugate gradients, with matmul_chain in place of the kernel matrix.

Many random fields are measured at the same places, and all are recovered in one solve. The first
plays the truth. The errors in the others are draws from the posterior, less its mean, so their
spread is its standard deviation.
"""

import math
from typing import Any

import _common as common
import numpy as np
from _common import to_host, xp
from matplotlib.figure import Figure
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from tqdm import tqdm

import fuselt

POINTS, CHECKED = 30_000 if common.ON_GPU else 2500, 1000
FIELDS, WAVES, NOISE = 32, 2048, 0.5
EDGE, HOLE, PIXELS = 8.0, 2.5, 80  # distances are in units of the kernel's length scale
TOLERANCE, MOST_STEPS = 1e-4, 1000


@fuselt.activation
def gaussian(z: Any, xx: Any, yy: Any) -> Any:
    return np.exp(z - 0.5 * (xx + yy))  # exp(-|x - y|^2 / 2), as z is x.y


@fuselt.activation
def cosine(z: Any) -> Any:
    return np.cos(z)


def kernel_times(x: Any, y: Any, v: Any) -> Any:
    """Return K(x, y) @ v. A GPU never stores K, which at 30,000 points would take 3.6 GB."""
    xx, yy = (x * x).sum(axis=1), (y * y).sum(axis=1)
    return fuselt.matmul_chain(x, y.T, v, activation=gaussian(xx[:, None], yy))


def solve(x: Any, targets: Any) -> Any:
    """Solve (K(x, x) + NOISE^2 I) @ weights = targets, for all the columns at once."""
    weights, residual, direction = xp.zeros_like(targets), targets.copy(), targets
    first = squares = (residual * residual).sum(axis=0)
    with tqdm(desc=f"{len(x)} points", unit=" steps") as progress:
        for _ in range(MOST_STEPS):
            product = kernel_times(x, x, direction) + NOISE**2 * direction
            step = squares / (direction * product).sum(axis=0)
            weights += step * direction
            residual -= step * product
            previous, squares = squares, (residual * residual).sum(axis=0)
            direction = residual + (squares / previous) * direction
            worst = math.sqrt(to_host(squares / first).max())
            progress.set_postfix(residual=f"{worst:.0e}", refresh=False)
            progress.update()
            if worst < TOLERANCE:
                return weights
    raise RuntimeError(f"the residual was still {worst:.0e} after {MOST_STEPS} steps")


def regress(x: np.ndarray, measured: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return the posterior mean at `places`, for each column of what was measured at `x`."""
    x, measured, places = map(xp.asarray, (x, measured, places))
    return to_host(kernel_times(places, x, solve(x, measured)))


def random_fields(places: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Draw from the prior, a field to a column, as sums of waves (random Fourier features)."""
    frequencies = common.normal(2, WAVES)
    phases = generator.uniform(0, 2 * math.pi, WAVES).astype(np.float32)
    heights = common.normal(WAVES, FIELDS, scale=math.sqrt(2 / WAVES))
    a, b, v, bias = map(xp.asarray, (places, frequencies, heights, phases))
    return to_host(fuselt.matmul_chain(a, b, v, bias=bias, activation=cosine))


def spread(errors: np.ndarray) -> np.ndarray:
    return np.sqrt((errors[:, 1:] ** 2).mean(axis=1))


def check(x: np.ndarray, measured: np.ndarray, grid: np.ndarray, fields: np.ndarray) -> None:
    """Compare with scikit-learn, which factorises the kernel matrix in float64."""
    means = regress(x, measured, grid)
    exact = GaussianProcessRegressor(RBF(1.0), alpha=NOISE**2, optimizer=None).fit(x, measured)
    expected, deviations = exact.predict(grid, return_std=True)
    error = common.relative_error(means, expected)
    ratio = np.mean(spread(fields - means) / deviations[:, 0])
    print(f"On {len(x)} points the means differ from scikit-learn's by {error:.0e},")
    print(f"and the standard deviations average {ratio:.2f} times its own")
    # At x, the means are off by less than the residual. Ten times that allows for the hole, and for
    # rounding. The deviations come from 31 draws: each is good to 13%, and their average to 2%.
    assert error < 10 * TOLERANCE
    assert abs(ratio - 1) < 0.1


def draw(x: np.ndarray, measured: np.ndarray, fields: np.ndarray, means: np.ndarray) -> Figure:
    figure = Figure(figsize=(8, 7.2), layout="constrained")
    panels = figure.subplots(2, 2).ravel()
    signed, limits = {"cmap": "RdBu_r", "vmin": -3, "vmax": 3}, (-EDGE, EDGE)
    panels[1].scatter(*x.T, c=measured[:, 0], s=60_000 / len(x), linewidths=0, **signed)
    panels[1].set_title(f"{len(x):,} noisy measurements")
    pictures: dict[int, Any] = {
        0: ("the true field", fields[:, 0], signed),
        2: ("posterior mean", means[:, 0], signed),
        3: ("posterior deviation, from draws", spread(fields - means), {"vmin": 0, "vmax": 1}),
    }
    for index, (title, values, colours) in pictures.items():
        image = values.reshape(PIXELS, PIXELS)
        panels[index].imshow(image, origin="lower", extent=2 * limits, **colours)
        panels[index].set_title(title)
    for axes in panels:
        axes.set(xlim=limits, ylim=limits, xticks=[], yticks=[], aspect="equal")
    figure.colorbar(panels[1].collections[0], shrink=0.8)
    figure.colorbar(panels[3].images[0], shrink=0.8)
    return figure


def main() -> None:
    folder = common.chart_folder(__doc__)
    common.say_where()

    generator = np.random.default_rng(1)
    x = generator.uniform(-EDGE, EDGE, (2 * POINTS, 2)).astype(np.float32)
    x = x[np.hypot(*x.T) > HOLE][:POINTS]  # nothing is measured in the middle
    axis = np.linspace(-EDGE, EDGE, PIXELS, dtype=np.float32)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    at_x, fields = np.split(random_fields(np.concatenate([x, grid]), generator), [POINTS])
    measured = at_x + common.normal(POINTS, FIELDS, scale=NOISE)

    check(x[:CHECKED], measured[:CHECKED], grid, fields)
    means = regress(x, measured, grid)
    typical = np.median(np.abs(means - fields)[:, 0])
    print(f"From {POINTS} points with noise of {NOISE}, the median error is {typical:.3f}")
    assert typical < NOISE / 3
    common.save_chart(draw(x, measured, fields, means), folder / "gaussian_process.png")


if __name__ == "__main__":
    main()
