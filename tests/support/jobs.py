"""The routes that `fuselt.explain` can tell apart, and calls that between them take every kind.

A route is a predicate on an `Explanation`. The cost rules and the library decide otherwise on other
GPUs, so routes are asserted on Hopper only, and elsewhere a test just checks its values.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from unittest import mock

import fuselt
from support import gpu
from support.bounds import assert_within
from support.data import float16, float32, layer
from support.expected import expect_linear, result_shape


def on_library(plan):
    return plan.backend in ("cublaslt", "gemm")


def fused_by_library(plan):
    return on_library(plan) and plan.fused


def with_a_pass(plan):
    return on_library(plan) and not plan.fused


def through_scratch(plan):
    return with_a_pass(plan) and plan.scratch_bytes > 0


def on_skinny(plan):
    return plan.backend == "skinny"


def fused_by_skinny(plan):
    return on_skinny(plan) and plan.fused


def on_direct(plan):
    return plan.backend == "direct"


def fused_by_direct(plan):
    return on_direct(plan) and plan.fused


def on_hopper(plan):
    return plan.backend == "hopper"


def fused_by_hopper(plan):
    return on_hopper(plan) and plan.fused


def without_a_product(plan):
    return plan.fused and not any(on(plan) for on in (on_library, on_skinny, on_direct, on_hopper))


def splitting_k(plan):
    """An algorithm with a negative count splits if it has the workspace for partial sums."""
    count = plan.algorithm.split_k if plan.algorithm else 1
    return count > 1 or (count < 0 and plan.workspace_bytes > 4096)


def copying_x(plan):
    return through_scratch(plan) and " x, as " in str(plan)


def copying_the_weight(plan):
    return through_scratch(plan) and " the weight, as " in str(plan)


def padding(plan):
    return plan.alignment == 16 and "padded to 16 bytes" in str(plan)


def with_a_tail(plan):
    return "the odd last columns are done apart" in str(plan)


def in_pieces(plan):
    return "works in pieces" in str(plan)


def as_bf16x3(plan):
    return "three bfloat16 products" in str(plan)


def assert_takes(plan, *routes):
    """Check that an `Explanation` shows each of the routes."""
    if routes and gpu.capability() == 90:
        missed = [route.__name__ for route in routes if not route(plan)]
        assert not missed, f"the call does not run {' or '.join(missed)}:\n{plan}"


@contextlib.contextmanager
def taking(*routes):
    """Check the routes of each call of `linear`, `matmul` or a `Linear` in the block.

    A call is explained on its own operands, since their layouts and addresses decide too.
    """
    plans = []

    def watch(owner, name):
        real = getattr(owner, name)

        @functools.wraps(real)
        def watched(*args, **kwargs):
            result = real(*args, **kwargs)
            call = args if owner is fuselt.Linear else (real, *args)
            plans.append(fuselt.explain(*call, **kwargs))
            return result

        return mock.patch.object(owner, name, watched)

    with watch(fuselt, "linear"), watch(fuselt, "matmul"), watch(fuselt.Linear, "__call__"):
        yield
    assert plans, "the block made no call that can be explained"
    for plan in plans:
        assert_takes(plan, *routes)


def assert_training_takes(x, weight, dy, *routes):
    """`linear_vjp` cannot be explained, so check the three products that it poses."""
    assert_takes(fuselt.explain(fuselt.linear, x, weight), *routes)
    assert_takes(fuselt.explain(fuselt.matmul, dy, weight), *routes)
    assert_takes(fuselt.explain(fuselt.matmul, dy.T, x), *routes)


def assert_spares_the_weight(prepared, x, weight, *routes):
    """Check that a `Linear` takes the routes of `linear`, but with no copy of its weight."""
    own, plain = fuselt.explain(prepared, x), fuselt.explain(fuselt.linear, x, weight)

    def on_the_prepared_weight(plan):
        return not copying_the_weight(plan)

    assert_takes(plain, copying_the_weight, *routes)
    assert_takes(own, on_the_prepared_weight, *routes)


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
