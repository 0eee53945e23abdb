"""The routes that `fuselt.explain` can tell apart, and checks that a call takes them.

A route is a predicate on an `Explanation`. The estimates and the library decide otherwise on other
GPUs, so routes are asserted on Hopper only, and elsewhere a test just checks its values.
"""

import contextlib
import functools
import re
from unittest import mock

import fuselt
from fuselt._dispatch.cache import forget_plans
from fuselt._plan.builder import Builder
from fuselt._plan.steps import KernelStep
from support import gpu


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


def in_slices(plan):
    return "of the best at a time" in str(plan)


def as_bf16x3(plan):
    return "three bfloat16 products" in str(plan)


def as_exact_parts(plan):
    return "six bfloat16 products" in str(plan)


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


@contextlib.contextmanager
def built_plans():
    """Forget the earlier plans, and yield a list of those that the block's calls make."""
    plans, build = [], Builder.build

    def watched(builder):
        plans.append(build(builder))
        return plans[-1]

    forget_plans()
    with mock.patch.object(Builder, "build", watched):
        yield plans


def kernel_steps(plans):
    return [step for plan in plans for step in plan.steps if isinstance(step, KernelStep)]


@contextlib.contextmanager
def launching(*kernels):
    """Check that the block's calls, between them, launch each of these kernels of ours.

    "a b" stands for either. A block with no call, such as that of a skipped test, passes.
    """
    with built_plans() as plans:
        yield
    if plans and gpu.capability() == 90:
        launched = {step.kernel.name for step in kernel_steps(plans)}
        missed = [names for names in kernels if launched.isdisjoint(names.split())]
        assert not missed, f"the calls launch {sorted(launched)}, and not {missed}"


def assert_training_takes(x, weight, dy, *routes):
    """Check each of the three products of `linear_vjp`: its backward plan holds two at once."""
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


def _assert_launches(backend, plan, by_backend):
    """Check that our kernels in an `Explanation` include one of each set for the backend."""
    if not backend.on_gpu:
        assert plan.backend == "host"
        return
    launched = set(re.findall(r"fuselt_([a-z_]*[a-z])\b", str(plan)))

    def in_the_kernels_of_its_backend(_):
        return all(launched & set(names.split()) for names in by_backend.get(backend.name, ()))

    assert_takes(plan, in_the_kernels_of_its_backend)


def assert_fuses(backend, plan):
    """A kernel of ours does it all in one launch, and the library leaves the formula to a pass."""
    ours = {name: [name] for name in ("hopper", "direct", "tiled", "reference")}
    ours["skinny"] = ["gemv small_k small_k_mma"]
    passes = {name: ["apply_epilogue"] for name in ("cublaslt", "gemm")}
    _assert_launches(backend, plan, ours | passes)

    def in_one_launch(plan):
        return plan.fused and plan.scratch_bytes == 0

    assert_takes(plan, *[in_one_launch] * (backend.name in ours))


_FUSED_REDUCERS = {"hopper": "hopper_reduce", "sweep": "sweep"}
_UNFUSED = ("cublaslt", "gemm", "reference")


def assert_reduces(backend, plan):
    """Check which of the three kernels makes the partial results."""
    first = dict.fromkeys(_UNFUSED, "reduce_rows") | _FUSED_REDUCERS
    _assert_launches(backend, plan, {name: [kernel] for name, kernel in first.items()})


def assert_selects(backend, plan):
    """Check which of the three kernels makes a search's sorted runs, and that they are merged."""
    first = dict.fromkeys(_UNFUSED, "select_rows") | _FUSED_REDUCERS
    _assert_launches(backend, plan, {name: [each, "merge_runs"] for name, each in first.items()})


def assert_chains(backend, plan):
    """Check that a kernel of ours multiplies by `v` too, or else that the backend does apart."""
    fused = {name: ["pack_v", kernel, "sum_parts"] for name, kernel in _FUSED_REDUCERS.items()}
    _assert_launches(backend, plan, fused)

    def as_two_products(plan):
        return plan.backend == backend.name and "fuselt_pack_v" not in str(plan)

    assert_takes(plan, *[as_two_products] * (backend.name in _UNFUSED))
