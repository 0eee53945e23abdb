"""The elementwise kernel that applies an epilogue, or the part that a GEMM could not fuse."""

from pathlib import Path

from fuselt._dtypes import DType
from fuselt._jit.arguments import Extent, Matrix, epilogue_arguments
from fuselt._jit.formulas import EpilogueFormula
from fuselt._plan.builder import Builder
from fuselt._plan.kernels import add_kernel, elementwise_launch, vector_arrays, vector_width
from fuselt._plan.work import activation_instructions, elementwise_work
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.views import View


def apply_epilogue(
    builder: Builder, epilogue: Epilogue, product: View | None, accumulator: DType
) -> None:
    """Apply `epilogue` to `product`, which was summed in `accumulator`, or to zeros if it is None.

    An epilogue with no `out` only saves values for the backward pass. `product` must then already
    have the result's type.
    """
    result = epilogue.array("out") or product
    assert result is not None
    needs_rows = epilogue.activation.gated or epilogue.is_scaled or epilogue.saves
    if result.is_column_major and not needs_rows:
        epilogue, result = epilogue.mapped(View.transposed), result.transposed()
        product = product and product.transposed()
    source = accumulator if product is None else product.dtype
    has_bits = "saved_signs" in epilogue  # each thread must then write a whole byte of sign bits
    width = 8 if has_bits else vector_width(source, result.dtype)
    arrays = [*vector_arrays(epilogue), product or result]
    shape, constants = elementwise_launch(result, arrays, width, aligns_stores=not has_bits)
    add_kernel(
        builder,
        Path(__file__).with_suffix(".cu"),
        shape,
        constants=constants
        | {"Source": source, "HAS_PRODUCT": product is not None, "ALIGNS_STORES": not has_bits},
        arguments={
            "extent": Extent.of(result.shape),
            "epilogue": epilogue_arguments(epilogue),
            "product": Matrix.of(product or result),
            "align_to": Matrix.of(result),
        },
        writes=epilogue.outputs,
        work=lambda: elementwise_work(
            builder.target,
            "epilogue",
            arrays if product else arrays[:-1],
            result.max_elements * activation_instructions(epilogue, result.dtype),
        ),
        summary=str(epilogue),
        formula=EpilogueFormula.of(epilogue, accumulator, result.dtype),
    )
