"""The `network` backend: one kernel for several narrow layers, from compute capability 8.0."""

from collections.abc import Iterator
from typing import NamedTuple

from fuselt._backends.network.launch import add_launches
from fuselt._backends.network.shape import FORMS, Shape, hidden_count
from fuselt._backends.network.work import work_of
from fuselt._dtypes import FLOAT32, HALVES
from fuselt._plan.builder import Backend, Builder, Candidate, Context
from fuselt._plan.chooser import NoRouteError
from fuselt._problem.gradients import SAVED_OPERAND
from fuselt._problem.network import Network
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import upper

_ROW_BYTES = 512  # of the widest activations that fit in a warp's registers
_MOST_ARGUMENT_WORDS = 480  # 8-byte words, of the 4 KiB that a kernel's parameters can take
_MATRIX_WORDS, _SCALAR_WORDS = 6, 2


class NetworkConfig(NamedTuple):
    """`form` names one of `FORMS`."""

    form: str = "mma.sync 16"


def _argument_words(problem: Problem) -> int:
    """Return a bound on the words of a layer's arguments."""
    epilogue = problem.epilogue.with_operands(bias=None)
    arrays = len([*epilogue.arrays()])
    matrices = arrays + 2 + 2 * (SAVED_OPERAND in epilogue)  # with weight, bias and prefetching
    return _MATRIX_WORDS * matrices + _SCALAR_WORDS * (len(epilogue.operands) - arrays)


def _sm_count(context: Context) -> int:
    return max(1, context.target.sm_count - context.options.sm_carveout)


def _shape_of(context: Context, network: Network, name: str) -> Shape | None:
    if FORMS[name].uses_wgmma and context.target.capability != (9, 0):
        return None
    return Shape.of(context.target, network, FORMS[name])


class FusedLayers(Backend[Network]):
    """Half types and float32, with any epilogue that a network's layers have."""

    name = "network"
    problem_type = Network
    Config = NetworkConfig
    can_be_forced = False
    can_save = True

    def declines(self, context: Context, problem: Network) -> str | None:
        problems = [layer.problem for layer in problem.layers]
        dtype = problems[0].dtype
        if context.target.capability < (8, 0):
            return "needs compute capability 8.0"
        if context.options.batch_invariant:
            return "would be taken for some row counts only, which batch_invariant forbids"
        if dtype not in (*HALVES, FLOAT32) or any(each.dtype != dtype for each in problems):
            return "multiplies in one half type, or in float32"
        *hidden, last = (each.out.dtype for each in problems)
        if any(each != dtype for each in hidden) or last not in (*HALVES, FLOAT32):
            return "writes float16, bfloat16 and float32"
        widths = [upper(size) for each in problems for size in (each.k, each.out.shape[-1])]
        if 0 in (*widths, problems[0].m) or max(widths) * dtype.itemsize > _ROW_BYTES:
            return f"takes widths from 1 to {_ROW_BYTES // dtype.itemsize}"
        if any(each.n != each.out.shape[-1] and not each.activation.gated for each in problems):
            return "cannot apply the gradient of a gated activation"
        passed = (*problems[: hidden_count(problem)], problems[-1])
        if sum(map(_argument_words, passed)) > _MOST_ARGUMENT_WORDS:
            return "has no room for the arguments of so many layers"
        if not any(_shape_of(context, problem, name) for name in FORMS):
            return "has no room for so many layers in shared memory"
        return None

    def candidates(self, context: Context, problem: Network) -> Iterator[Candidate]:
        for name in FORMS:
            if shape := _shape_of(context, problem, name):
                work = work_of(context.target, _sm_count(context), problem, shape)
                yield Candidate(NetworkConfig(name), work)

    def is_valid(self, config: NetworkConfig) -> bool:
        return config.form in FORMS

    def emit(self, builder: Builder, problem: Network, config: NetworkConfig) -> None:
        shape = _shape_of(builder.context, problem, config.form)
        if shape is None:
            raise NoRouteError
        add_launches(builder, problem, shape, _sm_count(builder.context))
