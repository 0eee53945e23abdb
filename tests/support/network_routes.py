"""The routes of `mlp` and `mlp_vjp` as test parameters, each of which checks that it is taken."""

import contextlib
import dataclasses
import itertools
from unittest import mock

import pytest

import fuselt
from fuselt._api.bindings import binding_of
from fuselt._backends.network import NetworkConfig
from fuselt._backends.network.shape import FORMS
from fuselt._dispatch.cache import forget_plans
from fuselt._operations.network import Mlp
from fuselt._operations.network_training import MlpBackward, MlpForward
from fuselt._operations.training import BiasForm
from fuselt._plan.builder import Builder
from fuselt._plan.steps import KernelStep
from fuselt._planner.network import BY_LAYERS
from fuselt._problem.activations import IDENTITY
from fuselt._problem.gradients import SAVED_OPERAND, Gradient
from support import gpu
from support.backends import Backend
from support.data import float32
from support.networks import FUSED_TYPES, is_gated
from support.planning import Script, array, plan_call, preferring

IN_THE_EPILOGUE, IN_A_PASS = "gradient in the epilogue", "gradient in a pass"
ROW_BYTES = 512  # of the widest layer that the kernel takes
MOST_SHARED_BYTES = 227 << 10


def kernel_steps(plans):
    return [step for plan in plans for step in plan.steps if isinstance(step, KernelStep)]


def fused_steps(plans):
    return [step for step in kernel_steps(plans) if step.kernel.name == "network"]


def constant(step, name):
    return dict(step.kernel.constants)[name]


@dataclasses.dataclass(frozen=True)
class Route(Backend):
    """The fused kernel in one of `FORMS`, or else layer by layer on the backend `name`."""

    form: str | None = None
    gradient: str | None = None  # where a backward layer that is not fused applies it

    def __str__(self):
        return (self.form or " ".join(filter(None, (self.name, self.gradient)))).replace(" ", "_")

    @property
    def is_planned(self):
        return self.on_gpu

    @property
    def preferences(self):
        choice = {"network": NetworkConfig(self.form)} if self.form else {BY_LAYERS: None}
        return choice | ({self.gradient: None} if self.gradient else {})

    @property
    def may_decline(self):
        """A form with taller tiles takes only the networks that it has the registers for."""
        return bool(self.form) and FORMS[self.form].warp_rows > 16

    def widest(self, dtype):
        """Return the widest layer to draw."""
        return ROW_BYTES // dtype.itemsize // (4 if self.may_decline else 1)

    def streamed_widths(self, dtype):
        """Return widths whose weights no GPU's shared memory holds."""
        width = ROW_BYTES // dtype.itemsize // (2 if self.may_decline else 1) - 8
        layer_bytes = width * width * (2 if dtype.itemsize == 2 else 6)
        return (39, *[width] * (MOST_SHARED_BYTES // layer_bytes + 2), 3)

    def must_fuse(self, case, *, backward=False):
        """Say whether a network is of the kind that the contract promises one launch for."""
        dtype, *others = case.dtypes
        if not (others and case.x.size) or set(others) != {dtype}:
            return False
        if dtype not in FUSED_TYPES or (case.out_dtype or dtype) not in FUSED_TYPES:
            return False
        if backward and is_gated(case.activation):
            return False
        last = len(case.weights[-1]) if backward else case.dy.shape[-1]
        widths = [*(weight.shape[1] for weight in case.weights), last]
        return 0 < min(widths) <= max(widths) <= ROW_BYTES // dtype.itemsize

    @contextlib.contextmanager
    def forced(self):
        if self.form and FORMS[self.form].uses_wgmma:
            gpu.require_hopper("wgmma")
        elif self.form:
            gpu.require_capability(80, "the network kernel")
        forget_plans()
        with super().forced(), preferring(self.preferences):
            try:
                yield
            finally:
                forget_plans()

    @contextlib.contextmanager
    def taken(self, *, fuses=True):
        """Yield the block's plans, and check them. If it `fuses`, a fused route must be taken."""
        plans, build = [], Builder.build

        def watched(builder):
            plans.append(build(builder))
            return plans[-1]

        forget_plans()
        with mock.patch.object(Builder, "build", watched):
            yield plans
        assert self.is_planned or not plans
        fused = fused_steps(plans)
        forms = {(constant(step, "USES_WGMMA"), constant(step, "WARP_ROWS")) for step in fused}
        assert forms <= {FORMS[self.form][:2]} if self.form else not fused
        if self.may_decline and fuses and not fused:
            pytest.skip(f"{self.form} does not have the registers for this network")
        assert fused or not (self.form and fuses), f"nothing is fused: {[p.reasons for p in plans]}"
        if self.name not in ("host", "auto"):
            assert {step.backend for plan in plans for step in plan.products} <= {self.name}
        if self.gradient == IN_A_PASS:
            assert not applies_gradients_in_epilogues(plans)


def applies_gradients_in_epilogues(plans):
    formulas = (step.kernel.formula for step in kernel_steps(plans))
    return any(each and isinstance(each.activation, Gradient) for each in formulas)


def plan_mlp(rows, widths, dtype, activation, work, target):
    """Plan a network with biases. `work`: "inference", "saving", "backward" or "backward to x"."""
    depth, function = len(widths) - 1, binding_of(activation).activation
    fields, arrays, biases = (
        (depth, function, IDENTITY),
        {"x": array(rows, widths[0], dtype=dtype)},
        {},
    )
    for layer, (k, n) in enumerate(itertools.pairwise(widths)):
        arrays[f"weights[{layer}]"] = array(n, k, dtype=dtype)
        biases[f"biases[{layer}]"] = array(n, dtype=dtype)
    if not work.startswith("backward"):
        operation = (Mlp if work == "inference" else MlpForward)(*fields)
        return plan_call(operation, arrays | biases, Script(target=target))
    shape, of_saved = MlpForward(*fields).check(arrays)[SAVED_OPERAND]
    arrays[SAVED_OPERAND] = array(*shape, dtype=of_saved)
    arrays["dy"] = array(rows, widths[-1], dtype=dtype)
    needs = work == "backward to x", (True,) * depth, (BiasForm(1, dtype),) * depth
    return plan_call(MlpBackward(*fields, *needs), arrays, Script(target=target))


HOST = Route("host")
FUSED = tuple(Route("auto", form) for form in FORMS)
LAYERS = Route("auto")
GRADIENT_ROUTES = tuple(Route("auto", gradient=each) for each in (IN_THE_EPILOGUE, IN_A_PASS))
WIDEST_FORMS = tuple(each for each in FUSED if each.widest(float32) == ROW_BYTES // 4)
PORTABLE = next(each for each in FUSED if not FORMS[each.form].uses_wgmma)
FORCED = (Route("cublaslt"), Route("reference"))


def over(*routes):
    """Run a test with the `route` fixture on these routes. Write it nearest the function."""
    marked = [pytest.param(r, id=str(r), marks=pytest.mark.gpu if r.on_gpu else ()) for r in routes]
    return pytest.mark.parametrize("route", marked, indirect=True)


def on_a_few_sms(route):
    """Return a scope in which a few thousand rows take each block through several passes."""
    return fuselt.options(sm_carveout=gpu.multiprocessors() - 3 if route.on_gpu else 0)
