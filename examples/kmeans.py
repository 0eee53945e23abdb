"""Cluster scikit-learn's digits by Lloyd's k-means, with matmul_reduce to assign the points.

The digits are "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from
https://archive.ics.uci.edu/ml/datasets/Optical+Recognition+of+Handwritten+Digits, under CC BY 4.0
(https://creativecommons.org/licenses/by/4.0/).
"""

from typing import Any

import _common as common
import numpy as np
from _common import to_host, xp
from matplotlib.figure import Figure
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

import fuselt

CLUSTERS, MOST_ROUNDS = 10, 100
SHOWN = 16  # members of each cluster, in the picture
CREDIT = "Digits: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0"


def nearest(points: Any, centres: Any) -> Any:
    """Return the index of each point's nearest centre, without storing the distances."""
    # |p - c|^2 = |p|^2 - 2 p.c + |c|^2, and the first term is the same for every centre.
    squared_norms = (centres * centres).sum(axis=1)
    return fuselt.matmul_reduce(points, centres.T, "argmin", alpha=-2.0, bias=squared_norms)


def lloyd(points: Any, centres: Any) -> tuple[Any, Any, int]:
    """Return the labels and the centres once no point moves, and the number of rounds."""
    clusters, previous = xp.arange(len(centres))[:, None], None
    for rounds in range(1, MOST_ROUNDS + 1):
        labels = nearest(points, centres)
        if np.array_equal(latest := to_host(labels), previous):
            return labels, centres, rounds
        members = (labels == clusters).astype(points.dtype)  # a row for each cluster
        centres = fuselt.matmul(members, points) / members.sum(axis=1)[:, None]
        previous = latest
    raise RuntimeError(f"points were still moving after {MOST_ROUNDS} rounds")


def draw(images: np.ndarray, labels: np.ndarray, centres: np.ndarray) -> Figure:
    """Show each centre beside some of its members."""
    members = np.stack([images[labels == cluster][:SHOWN] for cluster in range(CLUSTERS)])
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    panels = figure.subplots(1, 2, width_ratios=(1, SHOWN))
    grids = {"centre": centres[:, None], "the first members of its cluster": members}
    for axes, (title, grid) in zip(panels, grids.items(), strict=True):
        tiles = [[np.pad(digit.reshape(8, 8), 1) for digit in row] for row in grid]
        axes.imshow(np.block(tiles), cmap="gray_r")
        axes.set_title(title, fontsize="small")
        axes.set(xticks=[], yticks=[])
    figure.supxlabel(CREDIT, fontsize="x-small")
    return figure


def main() -> None:
    folder = common.chart_folder(__doc__)
    common.say_where()

    images = load_digits().data  # float64
    # The pixels are integers, so distances to plain images would tie. The noise prevents that.
    start = images[:CLUSTERS] + common.normal(CLUSTERS, 64, scale=0.1)
    labels, centres, rounds = lloyd(xp.asarray(images), xp.asarray(start))
    labels, centres = to_host(labels), to_host(centres)
    print(f"{len(images)} digits settled into {CLUSTERS} clusters in {rounds} rounds")

    expected = KMeans(CLUSTERS, init=start, n_init=1, tol=0, algorithm="lloyd").fit(images)
    agree = labels == expected.labels_
    print(f"{agree.sum()} of the {len(labels)} labels are the same as scikit-learn's")
    assert agree.all()
    assert common.relative_error(centres, expected.cluster_centers_) < 1e-12
    common.save_chart(draw(images, labels, centres), folder / "kmeans.png")


if __name__ == "__main__":
    main()
