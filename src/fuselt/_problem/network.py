"""Layers that feed each other, as in a multilayer perceptron or in its backward pass."""

from collections.abc import Callable
from typing import NamedTuple

from fuselt._dtypes import DType
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import Size, round_up
from fuselt._problem.views import VECTOR_BYTES, View, dense_strides

_UNSTORED = "unstored"


def unstored(shape: tuple[Size, ...], dtype: DType) -> View:
    """Return a view that has no memory, for values that only the next layer needs."""
    return View(_UNSTORED, dtype, shape, dense_strides(shape, dtype.itemsize))


def row_pitch(columns: int, dtype: DType) -> int:
    """Return the bytes between the rows of a matrix that is kept between layers."""
    return round_up(columns * dtype.itemsize, VECTOR_BYTES)


def is_stored(view: View) -> bool:
    """Say whether a view has memory."""
    return view.buffer != _UNSTORED


class Layer(NamedTuple):
    """One GEMM of a network. In a backward pass its result is `dz`, and the other fields apply."""

    problem: Problem
    column_sums: View | None = None  # receives the bias's gradient: the sum of the result's rows
    # `dweight` receives `result.T @ forward_input`.
    forward_input: View | None = None
    dweight: View | None = None
    continues_sums: bool = False  # add to `column_sums` and `dweight` instead of overwriting them

    def with_rows(self, change: Callable[[View], View]) -> "Layer":
        """Apply `change` to every array that has an M axis."""
        arrays = {n: change(view) for n, view in self.problem.views() if n != "b"}
        forward_input = self.forward_input and change(self.forward_input)
        return self._replace(problem=self.problem.with_views(**arrays), forward_input=forward_input)


class Network(NamedTuple):
    """Consecutive layers. Each layer's `a` is the previous layer's `out`."""

    layers: tuple[Layer, ...]

    @property
    def epilogue(self) -> Epilogue:
        """The last layer's epilogue."""
        return self.layers[-1].problem.epilogue

    def at_largest(self) -> "Network":
        """Return the same network with each dynamic size fixed at its largest."""
        return Network(
            tuple(each._replace(problem=each.problem.at_largest()) for each in self.layers)
        )

    def storing(self, index: int, view: View) -> "Network":
        """Return the network with one layer's result kept in `view`."""
        layers = [*self.layers]
        for place, name in ((index, "out"), (index + 1, "a"))[: len(layers) - index]:
            layers[place] = layers[place]._replace(
                problem=layers[place].problem.with_views(**{name: view})
            )
        return Network(tuple(layers))
