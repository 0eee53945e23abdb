"""Classify scikit-learn's digits by a vote of their nearest neighbours, found with matmul_topk.

The digits are "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from
https://archive.ics.uci.edu/ml/datasets/Optical+Recognition+of+Handwritten+Digits, under CC BY 4.0
(https://creativecommons.org/licenses/by/4.0/).
"""

from typing import Any

import _common as common
import numpy as np
from _common import to_host, xp
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import fuselt

NEIGHBOURS, CLASSES, KNOWN = 5, 10, 1200  # the other 597 digits are the queries
SHOWN = 5  # right answers, and wrong ones, in the picture
CREDIT = "Digits: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0"


def search(queries: Any, known: Any) -> tuple[Any, Any]:
    """Return the squared distances and the indices of each query's neighbours, nearest first."""
    # |q - p|^2 = |q|^2 - 2 q.p + |p|^2, and the first term does not change the order.
    squared_norms = (known * known).sum(axis=1)
    scores, indices = fuselt.matmul_topk(
        queries, known.T, NEIGHBOURS, largest=False, alpha=-2.0, bias=squared_norms
    )
    return scores + (queries * queries).sum(axis=1)[:, None], indices


def vote(labels: np.ndarray) -> np.ndarray:
    """Return the commonest label of each row, or the lowest of those that draw."""
    return (labels[:, :, None] == np.arange(CLASSES)).sum(axis=1).argmax(axis=1)


def draw(images: np.ndarray, labels: np.ndarray, indices: np.ndarray, right: np.ndarray) -> Figure:
    """Show some queries beside their neighbours, with each digit's true label."""
    rows = np.column_stack([np.arange(KNOWN, len(images)), indices])
    groups = {"classified rightly": rows[right][:SHOWN], "classified wrongly": rows[~right][:SHOWN]}
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    for axes, (title, group) in zip(figure.subplots(1, 2), groups.items(), strict=True):
        tiles = [[np.pad(images[digit].reshape(8, 8), 2) for digit in row] for row in group]
        axes.imshow(np.block(tiles), cmap="gray_r", extent=(0, 1 + NEIGHBOURS, len(group), 0))
        for (row, column), label in np.ndenumerate(labels[group]):
            colour = "tab:blue" if label == labels[group[row, 0]] else "tab:red"
            axes.text(column + 0.05, row + 0.05, label, color=colour, va="top", weight="bold")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xticks([0.5, 1 + NEIGHBOURS / 2], ["query", "its neighbours, nearest first"])
        axes.tick_params(length=0)
        axes.set(title=title, yticks=[])
    figure.supxlabel(CREDIT, fontsize="x-small")
    return figure


def main() -> None:
    folder = common.chart_folder(__doc__)
    common.say_where()

    images, labels = load_digits(return_X_y=True)
    known, queries = np.split(images.astype(np.float32), [KNOWN])
    distances, indices = map(to_host, search(xp.asarray(queries), xp.asarray(known)))
    answers = vote(labels[indices])
    right = answers == labels[KNOWN:]
    print(f"{right.sum()} of {len(queries)} digits were classified rightly ({right.mean():.1%})")

    # The pixels are small integers, so squared distances are exact in float32, and some tie.
    expected = KNeighborsClassifier(NEIGHBOURS).fit(images[:KNOWN], labels[:KNOWN])
    lengths, _ = expected.kneighbors(images[KNOWN:], NEIGHBOURS + 1)
    squares = np.rint(lengths**2)
    assert np.array_equal(distances, squares[:, :-1])
    assert np.array_equal(distances, ((queries[:, None] - known[indices]) ** 2).sum(axis=2))
    # Of two that tie for the last place, fuselt takes the first, and scikit-learn may take either.
    tied = squares[:, -2] == squares[:, -1]
    agree = answers == expected.predict(images[KNOWN:])
    print(f"Every distance is the same as scikit-learn's, and so are {agree.sum()} answers")
    print(f"{tied.sum()} queries have a tie for the last place, so their answers may differ")
    assert agree[~tied].all()
    common.save_chart(draw(images, labels, indices, right), folder / "neighbours.png")


if __name__ == "__main__":
    main()
