"""Planning with no GPU: a scripted library, and arrays without memory for the real dispatcher."""

import contextlib
import functools
import itertools
import struct
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import fuselt
from fuselt import lt
from fuselt._api.bindings import binding_of
from fuselt._backends.cublas.config import LibraryConfig
from fuselt._backends.cublas.runtime.library import Library
from fuselt._backends.cublas.step import LibraryStep
from fuselt._dispatch.checked import SIZE_NAMES
from fuselt._dispatch.dispatcher import Dispatcher
from fuselt._dispatch.fallback import Attempt
from fuselt._dtypes import INT4, storage
from fuselt._operations.linear import Layer
from fuselt._operations.matmul import Matmul
from fuselt._operations.quantized_linear import QuantizedLayer
from fuselt._operations.reduction import MatmulChain, MatmulReduce, MatmulTopk
from fuselt._operations.training import Backward, BiasForm
from fuselt._plan.builder import Builder
from fuselt._plan.steps import KernelStep
from fuselt._plan.target import Target
from fuselt._problem.activations import IDENTITY, parse_activation
from fuselt._problem.quantized import Scheme
from fuselt._problem.sizes import ROWS, StaticSizeNeededError
from fuselt._problem.views import dense_strides
from fuselt._tuning.choices import TunedChoices
from support.arrays import span
from support.data import float16, float32
from support.gpu import cupy

LIBRARY = (13, 1, 0)
TURING = Target("Tesla T4", (7, 5), 40, LIBRARY, 1590, 0.32e6, 4 << 20, 64 << 10)
AMPERE = Target("A100", (8, 0), 108, LIBRARY, 1410, 2.0e6, 40 << 20, 163 << 10)
RTX_3090 = Target("GeForce RTX 3090", (8, 6), 82, LIBRARY, 1695, 0.94e6, 6 << 20, 99 << 10)
L4 = Target("L4", (8, 9), 58, LIBRARY, 2040, 0.3e6, 48 << 20, 99 << 10)
ADA = Target("L40S", (8, 9), 142, LIBRARY, 2520, 0.86e6, 96 << 20, 99 << 10)
RTX_4090 = Target("GeForce RTX 4090", (8, 9), 128, LIBRARY, 2520, 1.0e6, 72 << 20, 99 << 10)
HOPPER = Target("H100", (9, 0), 132, LIBRARY, 1980, 3.35e6, 50 << 20, 227 << 10)
BLACKWELL = Target("B200", (10, 0), 148, (13, 7, 0), 1965, 7.7e6, 126 << 20, 227 << 10)
RTX_5090 = Target("GeForce RTX 5090", (12, 0), 170, LIBRARY, 2410, 1.8e6, 96 << 20, 99 << 10)
GPUS = {
    "T4": TURING, "A100": AMPERE, "3090": RTX_3090, "L4": L4, "4090": RTX_4090,
    "H100": HOPPER, "B200": BLACKWELL, "5090": RTX_5090,
}  # fmt: skip

MATMUL = Matmul(IDENTITY, None, True, False, False, False)

# Tuned choices.
PADDED = {"cublaslt": LibraryConfig(is_padded=True)}
UNPADDED = {"cublaslt": LibraryConfig(is_padded=False)}
UNFUSED = {"cublaslt": LibraryConfig(fuses_activation=False)}
SKINNY = {"skinny": None}


@contextlib.contextmanager
def preferring(preferred):
    """Have the chooser take these routes wherever they are on offer, and no tuned choice is."""
    outer = vars(Builder).get("choice")  # that of an enclosing block

    def choice(builder):
        own = outer.fget(builder) if outer else vars(builder)["choice"]
        return {**own, **{name: each for name, each in preferred.items() if name not in own}}

    extended = property(choice, lambda builder, own: vars(builder).update(choice=own))
    with mock.patch.object(Builder, "choice", extended, create=True):
        yield


@contextlib.contextmanager
def without(*backends):
    """Keep these classes of backend from competing. They can still be forced or chosen."""
    with pytest.MonkeyPatch.context() as patch:  # a mock would keep every call's arguments
        for backend in backends:
            patch.setattr(backend, "candidates", lambda *_: ())
        yield


_ALGORITHM_BYTES = struct.Struct("=3iq5i24x")  # the fields below, in 64 bytes


class Algorithm(NamedTuple):
    """What the planner reads of an `lt.Algorithm`."""

    id: int = 66
    split_k: int = 1
    reduction_scheme: lt.ReductionScheme = lt.ReductionScheme.NONE
    workspace_bytes: int = 0
    tile_id: int = 0
    waves: int = 1
    stages_id: int = 0
    cluster_shape_id: int = 0
    floating_point_emulation_support: bool = False

    def to_bytes(self):
        return _ALGORITHM_BYTES.pack(*map(int, self))


def split(ways, identifier=66, scheme=lt.ReductionScheme.COMPUTE_TYPE):
    return Algorithm(identifier, ways, scheme, 1 << 20)


def tuned_to(algorithm):
    """Return the tuned choice that names an algorithm."""
    return {"cublaslt": LibraryConfig(algorithm=algorithm.to_bytes().hex())}


class Script:
    """The planner's `Gpu`, and its `Library`, which keeps the queries.

    It offers `offers`, or `offers(gemm)`. `faults(trial, algorithm)` is the outcome of a trial.
    """

    def __init__(
        self, offers=(Algorithm(),), *, accepts=lambda *_: True, faults=lambda *_: (), target=HOPPER  # noqa: B008
    ):  # fmt: skip
        self.offers, self.accepts, self.faults, self.target = offers, accepts, faults, target
        self.queries, self.trials = [], []

    def __repr__(self):
        return f"<Script for {self.target.name}>"

    def state(self, kind):
        assert kind is Library
        return self

    def heuristics(self, gemm, count):
        self.queries.append(gemm)
        return list(self.offers(gemm) if callable(self.offers) else self.offers)[:count]

    def check(self, gemm, algorithm):
        known = Algorithm(*_ALGORITHM_BYTES.unpack(algorithm.to_bytes()))
        return known if self.accepts(gemm, known) else None

    def verdict(self, trial, algorithm):
        self.trials.append((trial, algorithm))
        return self.faults(trial, algorithm)


def address_of(operand):
    is_numpy = isinstance(operand, np.ndarray)
    return operand.__array_interface__["data"][0] if is_numpy else operand.data.ptr


def span_of(operand):
    return span(address_of(operand), operand.shape, operand.strides, operand.itemsize)


def array_at(address, shape, dtype, strides):
    """Return a CuPy array that only claims its address. Nothing may read or write it."""
    low, high = span(address, shape, strides, dtype.itemsize)
    memory = cupy.cuda.UnownedMemory(low, high - low, None, 0)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, address - low), strides)


_far_apart = itertools.cycle(range(1 << 50, 1 << 62, 1 << 50))


def array(*shape, dtype=float16, strides=None, offset=0):
    """Return an array of any size that has no memory, and overlaps only itself.

    Strides, and the offset from an aligned address, count elements.
    """
    dtype = np.dtype(dtype)
    strides = dense_strides(shape, 1) if strides is None else strides
    address = next(_far_apart) + offset * dtype.itemsize
    return array_at(address, shape, dtype, tuple(stride * dtype.itemsize for stride in strides))


NOT_ROWS = SIZE_NAMES[1:]
_dispatcher_of = functools.cache(Dispatcher)  # a key holds its dispatcher's number


def inspect(operation, arrays, script=None, *, exact=()):
    """Have a dispatcher read `arrays`. Return the checked call, its variables and its key."""
    on_device = {
        name: array_at(address_of(each), each.shape, each.dtype, each.strides)
        for name, each in arrays.items()
        if each is not None
    }
    return _dispatcher_of(operation).inspect(on_device, script or Script(), exact)


def plan_call(
    operation,
    arrays,
    script=None,
    *,
    choose=None,
    failed=(),
    saves_memory=False,
    exact=(),
    **options,
):
    """Return the plan that has the fewest exact sizes, as the dispatcher finds it.

    `choose` is the tuned choice, or a function from a product to it.
    """
    chooser = choose if callable(choose) else lambda _: choose or {}

    exact = set(exact)
    while True:
        try:
            with fuselt.options(**options):
                call, _, _ = inspect(operation, arrays, script, exact=exact)
            return Attempt(call, frozenset(failed), saves_memory).build(chooser)
        except StaticSizeNeededError as need:
            assert need.names - exact  # noqa: PT017
            exact |= need.names


def plan_with_fallback(attempt, rows):
    """Plan as a call does, passing over a backend that fails. Return the `Planned`."""
    chooser = TunedChoices(attempt.call.device, attempt.call.options, may_tune=False)
    return attempt.plan_with_fallback(chooser, {ROWS: rows})


def plan_linear(
    m, k, n, dtype=float16, *, activation=None, out_dtype=None, prepared=False, bias=True,
    arrays=None, **circumstances,
):  # fmt: skip
    """Plan a layer on contiguous operands, except for those in `arrays`."""
    operands = {"x": array(m, k, dtype=dtype), "weight": array(n, k, dtype=dtype)}
    if bias:
        operands["bias"] = array(n, dtype=out_dtype or dtype)
    if prepared:
        operands["weight"] = array(n, k, dtype=dtype, strides=(k + -k % 16, 1))
    operation = Layer(parse_activation(activation)[0], out_dtype, prepared)
    return plan_call(operation, operands | (arrays or {}), **circumstances)


def plan_matmul(a, b, *, c=None, out=None, **circumstances):
    return plan_call(MATMUL, {"a": a, "b": b, "c": c, "out": out}, **circumstances)


def plan_reducing(
    m, k, n, dtype=float16, *, reduction=None, best=None, t=None, largest=True, v_dtype=None,
    activation=None, **circumstances,
):  # fmt: skip
    """Plan a `reduction`, a search for the `best` few, or a chain whose `v` has `t` columns."""
    function = binding_of(activation).activation
    fields = function, None, True, False, False, False
    arrays = {"a": array(m, k, dtype=dtype), "b": array(k, n, dtype=dtype, strides=(1, k))}
    arrays |= {name: array(n, dtype=float32) for name in function.array_parameters.values()}
    if reduction:
        return plan_call(MatmulReduce(*fields, reduction=reduction), arrays, **circumstances)
    if best:
        return plan_call(MatmulTopk(*fields, k=best, largest=largest), arrays, **circumstances)
    arrays["v"] = array(n // function.branches, t, dtype=v_dtype or dtype)
    return plan_call(MatmulChain(*fields), arrays, **circumstances)


def coded_arrays(name, scheme, rows, k, *, per_row=True):
    """Return a quantised operand's arrays, by their names in `QuantizedLayer`."""
    of_rows = (rows, 1) if name == "x" else (rows,)
    scales = scheme.grid((rows, k)) if scheme.block else of_rows * per_row
    return {
        name: array(rows, k // scheme.codes_per_byte, dtype=storage(scheme.format)),
        f"{name}_scale": array(*scales, dtype=float32),
        f"{name}_zero_point": array(*scales, dtype=np.uint8) if scheme.format == INT4 else None,
    }


def plan_quantized(
    m, k, n, stored, *, block=None, per_row=True, on_the_fly=False, weight_only=False,
    dtype=float16, activation=None, arrays=None, **circumstances,
):  # fmt: skip
    """Plan a layer whose weight has the format `stored`. By default `x` comes quantised too."""
    weight = Scheme(np.dtype(stored), block)
    x = None if on_the_fly or weight_only else weight.of_input if block else weight
    operands = {"x": array(m, k, dtype=dtype), "bias": array(n, dtype=dtype)}
    operands |= coded_arrays("weight", weight, n, k, per_row=per_row)
    operands |= coded_arrays("x", x, m, k, per_row=per_row) if x else {}
    function, x_dtype = parse_activation(activation)[0], dtype if x else None
    operation = QuantizedLayer(function, None, False, x, x_dtype, weight, on_the_fly)
    return plan_call(operation, operands | (arrays or {}), **circumstances)


def plan_backward(m, k, n, dtype=float16, *, activation=None, needs="xwb", **circumstances):
    """Plan the gradients whose initials are in `needs`."""
    function = parse_activation(activation)[0]
    saved = (
        array(m, -(-n // 8), dtype=np.uint8) if function.sign_suffices else array(m, n, dtype=dtype)
    )
    arrays = {
        "dy": array(m, n // 2 if function.gated else n, dtype=dtype),
        "saved": saved if activation else None,
        "x": array(m, k, dtype=dtype),
        "weight": array(n, k, dtype=dtype),
    }
    bias = BiasForm(1, dtype) if "b" in needs else None
    operation = Backward(function, "x" in needs, "w" in needs, bias, False, False, False, False)
    return plan_call(operation, arrays, **circumstances)


def problems_of(plan, *arguments, **keywords):
    """Return the products that a function such as `plan_linear` asks a tuned choice for."""
    problems = []
    plan(*arguments, **keywords, choose=lambda problem: problems.append(problem) or {})
    return problems


def names(plan):
    """Name each step: a kernel of ours, "cublaslt" or "gemm"."""

    def name(step):
        if isinstance(step, KernelStep):
            return step.kernel.name
        return "gemm" if step.algorithm is None else "cublaslt"

    return [name(step) for step in plan.steps]


def library_steps(plan):
    return [step for step in plan.steps if isinstance(step, LibraryStep)]


def only_call(plan):
    """Return the plan's one library step."""
    (step,) = library_steps(plan)
    return step
