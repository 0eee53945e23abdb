"""FP8 with a scale for each (128, 128) of the weight and each (1, 128) of `x`, on cuBLASLt.

cuBLASLt needs M to be a multiple of 4. Any other M is padded, so the result goes to scratch and an
elementwise kernel copies it out, which adds about 18% at N = K = 4096 by the estimates. A plan for
a bucket of row counts would have to do that at every M, so each row count gets its own plan.
"""

from functools import partial

from fuselt._backends.cublas import limits
from fuselt._backends.cublas.algorithms import NoAlgorithmError
from fuselt._backends.cublas.config import LibraryConfig
from fuselt._backends.cublas.fusion import add_library_call
from fuselt._backends.cublas.gemm import SCALE_BLOCK
from fuselt._backends.cublas.options import has_scale_modes
from fuselt._backends.cublas.padding import gemm_form
from fuselt._dtypes import FLOAT8S, FLOAT32
from fuselt._passes.copy import copy
from fuselt._passes.quantize import quantize
from fuselt._plan.builder import Backend, Builder, Context, NoConfig, OverBudgetError
from fuselt._plan.chooser import NoRouteError
from fuselt._problem.problem import Problem
from fuselt._problem.quantized import SCALE_MULTIPLE, Coded, QuantizedProblem
from fuselt._problem.sizes import round_up, static
from fuselt._problem.views import VECTOR_BYTES, View
from fuselt._rewrites.gating import gate_in_a_pass


def _scale_matrix(builder: Builder, rows: int, columns: int) -> View:
    return builder.dense_scratch((rows, round_up(columns, SCALE_MULTIPLE)), FLOAT32)


def _in_library_form(builder: Builder, scales: View, name: str) -> View:
    """Return the scales as float32, with the row pitch that cuBLASLt assumes.

    That is the row's length, rounded up to `SCALE_MULTIPLE` elements.
    """
    rows, columns = map(static, scales.shape)
    pitch = round_up(columns, SCALE_MULTIPLE)
    has_pitch = rows == 1 or scales.strides[0] == pitch * FLOAT32.itemsize
    is_whole = columns + scales.padding[1] >= pitch
    is_dense = scales.dtype == FLOAT32 and scales.has_contiguous_rows and has_pitch and is_whole
    if is_dense and scales.alignment() == VECTOR_BYTES:
        return scales
    duplicate = _scale_matrix(builder, rows, columns)
    copy(builder, scales, duplicate, f"{name}, as the library reads them")
    return duplicate


def _x_in_blocks(builder: Builder, problem: QuantizedProblem) -> tuple[View, View]:
    """Return the codes of `x`, and its scales with one row for each block of K."""
    x, scheme = problem.x, problem.x_scheme
    if isinstance(x, Coded):
        return x.data, _in_library_form(builder, x.scale.transposed(), "x's scales")
    assert scheme is not None
    (m, k), (_, blocks) = map(static, x.shape), map(static, scheme.grid(x.shape))
    data = builder.scratch((round_up(m, SCALE_MULTIPLE), k), scheme.format)
    # The padding rows are left uninitialised, since their results are discarded.
    data = data._replace(shape=(m, k), padding=(-m % SCALE_MULTIPLE, 0))
    scales = _scale_matrix(builder, blocks, m)
    quantize(builder, x, Coded(scheme, data, scales._replace(shape=(blocks, m)).transposed()))
    return data, scales


def _add_call(builder: Builder, problem: Problem) -> None:
    if limits.axis_past_limits(builder, problem) is not None:
        raise OverBudgetError
    form = gemm_form(builder.options, problem, is_padded=True)
    form = form._replace(m=round_up(static(problem.m), SCALE_MULTIPLE))
    add_library_call(builder, problem, form, LibraryConfig(), is_lt=True)


class BlockScaled(Backend[QuantizedProblem]):
    """`cublasLtMatmul` on the FP8 codes, with their block scales."""

    name, key = "cublaslt", "cublaslt with block scales"
    problem_type = QuantizedProblem
    can_be_forced = False  # forcing `CublasLt` forces this too, since they share a name
    is_general = True

    def declines(self, context: Context, problem: QuantizedProblem) -> str | None:
        x, weight = problem.multiplied_x, problem.weight.scheme
        is_supported = (
            x is not None
            and (x.block, weight.block) == ((1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK))
            and {x.format, weight.format} <= {*FLOAT8S}
            and has_scale_modes(context.target)
            and problem.x_data.ndim == 2
            and not (context.options.batch_invariant or context.saves_memory)
        )
        return None if is_supported else "has no mode for these scales"

    def emit(self, builder: Builder, problem: QuantizedProblem, config: NoConfig) -> None:
        builder.note("cuBLASLt applies the blocks' scales")
        (a, a_scales), weight = _x_in_blocks(builder, problem), problem.weight
        scales = (a_scales, _in_library_form(builder, weight.scale, "the weight's scales"))
        product = Problem(
            a, weight.data, weight.scheme.format, problem.epilogue, block_scales=scales
        )
        try:
            with builder.scratch_budget(product):
                if product.activation.gated:
                    gate_in_a_pass(builder, product, partial(_add_call, builder))
                else:
                    _add_call(builder, product)
        except (NoAlgorithmError, OverBudgetError):
            raise NoRouteError from None
