"""Fixed calls of `fuselt.linear` that between them take every kind of route."""

import dataclasses
from collections.abc import Callable

import fuselt
from support.bounds import assert_within
from support.data import float16, float32, layer
from support.expected import expect_linear, result_shape
from support.routes import (
    assert_takes,
    copying_the_weight,
    copying_x,
    fused_by_library,
    fused_by_skinny,
    padding,
    splitting_k,
    through_scratch,
    with_a_pass,
    without_a_product,
)


@dataclasses.dataclass(frozen=True)
class Job:
    """A call of `fuselt.linear`, apart from its data."""

    size: tuple[int, int, int]
    activation: str | None = None
    weight_layout: str = "c"
    weight_dtype: object = float16
    route: Callable[[fuselt.Explanation], bool] | None = None  # under backend="auto"

    def values(self, seed):
        x, weight, bias = layer(*self.size, float16, seed)
        return x, weight.astype(self.weight_dtype), bias

    def prepare(self, backend, seed=0):
        return Run(self, backend, seed)


class Run:
    """A job with its operands on the device. Calling it writes `out` and allocates no result."""

    def __init__(self, job, backend, seed):
        self._job, self._backend = job, backend
        x, self._weight, self._bias = job.values(seed)
        self.x, self.bias = backend.put_all(x, self._bias)
        self.weight = backend.put(self._weight, job.weight_layout)
        self.out = backend.blank(result_shape(job.size[::2], job.activation), self._weight.dtype)
        self._x = x

    def __call__(self):
        activation = self._job.activation
        return fuselt.linear(self.x, self.weight, self.bias, activation=activation, out=self.out)

    def check_route(self):
        arrays, activation = (self.x, self.weight, self.bias), self._job.activation
        plan = fuselt.explain(fuselt.linear, *arrays, activation=activation, out=self.out)
        assert_takes(plan, self._job.route)

    def change_input(self, seed):
        self._x = self._job.values(seed)[0]
        self._backend.assign(self.x, self._x)

    def check(self):
        expected = expect_linear(self._x, self._weight, self._bias, activation=self._job.activation)
        assert_within(self.out, expected)


JOBS = {
    "fused": Job((64, 256, 128), "relu", route=fused_by_library),
    "with a pass": Job((64, 256, 128), "gelu", route=with_a_pass),
    "gated": Job((40, 72, 48), "swiglu", route=through_scratch),
    "few rows": Job((2, 256, 1024), "gelu", route=fused_by_skinny),
    "split": Job((24, 16384, 24), route=splitting_k),
    "long and small": Job((4, 32768, 8), route=splitting_k),
    "copied": Job((40, 72, 48), weight_layout="stepped", route=copying_the_weight),
    "cast": Job((40, 72, 48), weight_dtype=float32, route=copying_x),
    "empty sum": Job((40, 0, 48), "relu", route=without_a_product),
    "padded": Job((2048, 1001, 1023), route=padding),
}
