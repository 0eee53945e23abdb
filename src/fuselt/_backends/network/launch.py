"""Adding the launch of network.cu to a plan."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fuselt._backends.network.shape import CHUNK, Shape, epilogue_of, formula_of, hidden_count
from fuselt._backends.network.work import work_of
from fuselt._dtypes import BFLOAT16, FLOAT32, HALVES
from fuselt._jit.arguments import Extent, Matrix, epilogue_arguments
from fuselt._jit.kernel import Constant, declarations
from fuselt._jit.wgmma import Place, wgmma_source
from fuselt._passes.activation_backward import sum_columns
from fuselt._plan.builder import Builder
from fuselt._plan.kernels import add_kernel, all_aligned
from fuselt._plan.precision import full_compute_type
from fuselt._plan.steps import LaunchShape
from fuselt._problem.activations import RELU
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.gradients import SAVED_OPERAND
from fuselt._problem.network import Layer, Network, is_stored
from fuselt._problem.sizes import static, upper
from fuselt._problem.variables import SCRATCH
from fuselt._problem.views import VECTOR_BYTES, View

_VECTOR = 8  # the elements of a weight that a thread loads at a time


class Prefetched(NamedTuple):
    """The kernel argument for an array whose rows are prefetched."""

    matrix: Matrix
    row_bytes: int  # from one row to the next, or 0 to prefetch nothing

    @classmethod
    def of(cls, view: View | None) -> "Prefetched":
        """Build the argument. An array is prefetched only if it has no large gaps."""
        stride, used = (view.max_strides[0], view.max_spans[1]) if view else (0, 0)
        is_dense = view and view.has_contiguous_rows and 0 < stride <= 2 * used + VECTOR_BYTES
        return cls(Matrix.of(view), stride if is_dense else 0)


def _has_whole_vectors(view: View, branches: int) -> bool:
    """Return True if 16-byte accesses are safe. Scratch and `saved` have padded rows."""
    width, is_ours = VECTOR_BYTES // view.dtype.itemsize, view.buffer in (SCRATCH, SAVED_OPERAND)
    is_whole = static(view.shape[-1]) // branches % width == 0 or (is_ours and branches == 1)
    return is_whole and all_aligned([view], 1)


def _constants_of(layer: Layer) -> dict[str, Constant]:
    """Return the members of a layer's `Segment` that do not depend on its place in the network."""
    problem, epilogue = layer.problem, epilogue_of(layer)
    bias, branches = problem.epilogue.array("bias"), problem.activation.branches
    n = static(problem.out.shape[-1])
    is_k_major = not problem.b.prefers_column_major
    arrays = [(name, epilogue.array(name)) for name in epilogue.operands]
    aligned = (
        bool(view and _has_whole_vectors(view, branches if name == "saved_z" else 1))
        for name, view in arrays
    )
    return {
        "K": static(problem.k),
        "N": n,
        "BRANCHES": branches,
        "Weight": problem.b.dtype,
        "Bias": bias.dtype if bias else problem.dtype,
        "Result": problem.out.dtype,
        "IS_K_MAJOR": is_k_major,
        "IS_ALIGNED": all_aligned([problem.b.by_lines()], _VECTOR)
        and (is_k_major or n % _VECTOR == 0),
        "ALIGNED_OPERANDS": sum(flag << index for index, flag in enumerate(aligned)),
        "SAVED_OPERAND": [*epilogue.operands].index(SAVED_OPERAND)
        if SAVED_OPERAND in epilogue
        else 0,
        "STORES": is_stored(problem.out),
        "SUMS_COLUMNS": layer.column_sums is not None,
        "IS_PLAIN_RELU": problem.activation is RELU
        and problem.dtype in HALVES
        and not epilogue.saves,
    }


def _segments(network: Network, shape: Shape) -> Iterator[str]:
    """Yield the definition of each `Segment`."""
    layers, first, hidden = network.layers, 0, hidden_count(network)
    described = [
        _constants_of(layer) | {"IS_HIDDEN": index < hidden, "IS_RESIDENT": own.is_resident}
        for index, (layer, own) in enumerate(zip(layers, shape.layers, strict=True))
    ]
    yield "template <int> struct Segment;"
    for number, (constants, same) in enumerate(itertools.groupby(described)):
        count = len([*same])
        place = {
            "FIRST": first,
            "COUNT": count,
            "IS_LAST": first + count == len(layers),
            "BYTES": shape.weight_bytes(shape.layers[first]),
            "FIRST_BYTE": shape.first_bytes[first],
            "FIRST_COLUMN": shape.first_columns[first],
        }
        yield f"template <> struct Segment<{number}> {{"
        yield from (
            line.replace("constexpr", "static constexpr")
            for line in declarations((constants | place).items())
        )
        if shape.form.uses_wgmma:
            dtype = BFLOAT16 if shape.dtype == FLOAT32 else shape.dtype
            order: Place = "k-major" if constants["IS_K_MAJOR"] else "mn-major"
            columns = shape.layers[first].columns
            for width in sorted({min(columns, CHUNK), columns % CHUNK} - {0}):
                yield "static" + wgmma_source(dtype, dtype, width, ("registers", order))
        yield "};"
        first += count


def add_launches(builder: Builder, network: Network, shape: Shape, sm_count: int) -> None:
    """Add the kernel, and a launch for each layer whose columns it has partly summed."""
    layers, problems = network.layers, [layer.problem for layer in network.layers]
    x, arguments = problems[0].a, [_arguments_of(epilogue_of(layer)) for layer in layers]
    blocks = shape.blocks(upper(x.shape[0]), sm_count)
    threads = 32 * (shape.consumer_warps + shape.producer_warps)
    sums = (
        builder.scratch((blocks, shape.first_columns[-1]), FLOAT32) if shape.sums_columns else None
    )
    saved = [each.epilogue.array(SAVED_OPERAND) for each in problems]
    widths = " to ".join(
        str(size) for size in (x.shape[1], *(each.out.shape[1] for each in problems))
    )
    builder.note(
        f"{'streams the weights through' if shape.stages else 'keeps the weights in'} shared memory"
    )
    add_kernel(
        builder,
        Path(__file__).with_name("network.cu"),
        LaunchShape((blocks, 1, 1), (threads, 1, 1), shared_bytes=shape.total_bytes),
        constants={
            "Source": shape.dtype,
            "XSource": x.dtype,
            "Accumulator": FLOAT32,
            "THREADS": threads,
            "CONSUMER_WARPS": shape.consumer_warps,
            "USES_WGMMA": shape.form.uses_wgmma,
            "WARP_ROWS": shape.form.warp_rows,
            "STREAMS": shape.stages > 0,
            "STAGES": max(1, shape.stages),
            "STAGE_BYTES": shape.stage_bytes,
            "ALL_COLUMNS": shape.first_columns[-1],
            "BIASES_OFFSET": shape.biases_offset,
            "SUMS_OFFSET": shape.sums_offset,
            "BARRIERS_OFFSET": shape.barriers_offset,
            "ALIGNED": False,
            "X_ALIGNED": all_aligned([x], VECTOR_BYTES // x.dtype.itemsize)
            and x.dtype.itemsize > 1,
            "HAS_BIASES": any("bias" in each.epilogue for each in problems),
            "READS_SAVED": any(saved),
            "SUMS_COLUMNS": shape.sums_columns,
        },
        arguments={
            "extent": Extent.of(x.shape),
            "x": Prefetched.of(x),
            "weights": tuple(Matrix.of(each.b.by_lines()) for each in problems),
            "biases": tuple(Matrix.of(each.epilogue.array("bias")) for each in problems),
            "hidden": tuple(arguments[: hidden_count(network)]),
            "last": arguments[-1],
            "saved": tuple(map(Prefetched.of, saved if any(saved) else [None])),
            "column_sums": Matrix.of(sums),
        },
        writes=filter(
            is_stored,
            (*(v for each in problems for v in each.epilogue.outputs), *filter(None, [sums])),
        ),
        work=lambda: work_of(builder.target, sm_count, network, shape),
        summary=f"{len(layers)} layers of {widths}, on {shape.form.instruction}",
        scopes={"hidden": formula_of(layers[0]), "last": formula_of(layers[-1])},
        preamble="\n".join(_segments(network, shape)),
        compute_type=full_compute_type(FLOAT32),
    )
    for layer, first in zip(layers, shape.first_columns, strict=False):
        if sums and layer.column_sums:
            own = sums.sliced(-1, first, first + static(layer.column_sums.shape[-1]))
            sum_columns(builder, own, layer.column_sums, accumulates=layer.continues_sums)


def _arguments_of(epilogue: Epilogue) -> dict[str, object]:
    return {
        **epilogue_arguments(epilogue),
        **({} if is_stored(epilogue.out) else {"out": Matrix.of(None)}),
    }
