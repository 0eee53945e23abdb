"""The steps of a layer's forward and backward passes for training."""

from typing import NamedTuple

from fuselt._activations import IDENTITY, RELU, Activation
from fuselt._dtypes import HALVES, DType, accumulator
from fuselt._kernels.source import Constant
from fuselt._planning.arguments import (
    MAX_GRID,
    THREADS,
    Geometry,
    all_aligned,
    extent_words,
    lanes_for,
    launch,
    matrix_words,
)
from fuselt._planning.builder import Builder
from fuselt._planning.passes import dense_copy, finish, sweep_over
from fuselt._planning.problem import Problem
from fuselt._planning.product import plan_product
from fuselt._planning.sizes import ALPHA, ONE, SLOPE, Scalar, Word, ceil_div
from fuselt._planning.views import View

_DEPTH = 4
_ONE_STAGE_ROWS = 1024  # a second launch costs more than one block takes to walk these
_BLOCKS_PER_SM = 12  # whole waves, whether 2, 3, 4 or 6 blocks fit at once


class BackwardPass(NamedTuple):
    """A backward pass. Gradients that are not needed are None."""

    activation: Activation
    dtype: DType  # of the layer's result
    dy: View
    saved: View | None
    x: View
    weight: View
    dx: View | None
    dweight: View | None
    dbias: View | None
    is_scaled: bool  # the parameters' gradients are multiplied by alpha
    scale_is_zero: bool
    adds_to_dweight: bool
    adds_to_dbias: bool
    has_wide_scale: bool


def _matrix(builder: Builder, view: View, name: str) -> View:
    """Fold the leading axes into rows, on a copy if the strides demand it."""
    matrix = view.as_matrix() or dense_copy(builder, view, f"{name}, as a matrix").as_matrix()
    assert matrix is not None
    return matrix


def plan_forward(builder: Builder, problem: Problem, saved: View | None) -> None:
    """Compute a new, dense `out`, and save the sums or just their signs."""
    activation = problem.activation
    if saved is None or problem.out.size == 0:
        plan_product(builder, problem)
    elif activation.sign_suffices:
        # ReLU's result has the signs that matter, so the library may as well apply it.
        fused = activation if activation is RELU else IDENTITY
        plan_product(builder, problem._replace(activation=fused))
        out, signs = _matrix(builder, problem.out, "y"), _matrix(builder, saved, "the signs")
        geometry, constants = sweep_over(out, [], 8, leads=False)
        constants |= {
            "Result": out.dtype,
            "Sum": accumulator(out.dtype),
            "ACTIVATES": fused is IDENTITY,
        }
        words = [*extent_words(out.shape), *matrix_words(out), *matrix_words(signs), SLOPE]
        summary = "one bit for each element, for the backward pass"
        launch(
            builder,
            "signs",
            summary,
            geometry,
            words,
            constants,
            writes=[out, signs],
            activation=activation,
        )
    else:
        plan_product(builder, problem._replace(out=saved, activation=IDENTITY))
        finish(builder, problem.after_sum(), saved)


def plan_backward(builder: Builder, job: BackwardPass) -> None:
    """One pass for the activation and the bias, then a product for each other gradient."""
    dz = dy = _matrix(builder, job.dy, "dy")
    rows, columns = dy.shape[0], job.weight.shape[0]
    alpha = ALPHA if job.is_scaled else ONE
    saved = job.saved and _matrix(builder, job.saved, "what was saved")
    writes_dz = saved is not None and bool(job.dx or job.dweight)
    if writes_dz:
        dz = builder.scratch((rows, columns), job.dtype)
    if columns and (job.dbias or (writes_dz and rows)):
        dbias = job.dbias and job.dbias.relaid((1, columns), (0, job.dbias.strides[-1]))
        derivative = _Derivative(job.activation, job.dtype, dy, saved, dz if writes_dz else None)
        _derive(builder, derivative, dbias, alpha, accumulate=job.adds_to_dbias)
    if job.dx:
        dx = _matrix(builder, job.dx, "dx")
        plan_product(builder, Problem(dz, job.weight.transposed(), dx, job.dtype))
    if job.dweight:
        x = _matrix(builder, job.x, "x")
        problem = Problem(
            dz.transposed(),
            x.transposed(),
            job.dweight,
            job.dtype,
            alpha=alpha,
            alpha_is_zero=job.scale_is_zero,
            has_wide_scalars=job.has_wide_scale,
            depth_varies=True,
        )
        if job.adds_to_dweight and job.dweight.dtype in HALVES:
            # Adding in place to a half type rounds the product first, as a residual allows.
            problem = problem._replace(residual=job.dweight)
        elif job.adds_to_dweight:
            problem = problem._replace(c=job.dweight, beta=ONE)
        plan_product(builder, problem)


class _Derivative(NamedTuple):
    activation: Activation
    dtype: DType
    dy: View
    saved: View | None
    dz: View | None


def _geometry(builder: Builder, dy: View, lanes: int, *, sums: bool, one_stage: bool) -> Geometry:
    """Choose the block's width by the layout, and the block rows by how idle the GPU would be."""
    rows, packs = dy.shape[0], ceil_div(dy.shape[1], lanes)
    one_stage = sums and (one_stage or rows <= _ONE_STAGE_ROWS)
    blocks_wanted = _BLOCKS_PER_SM * builder.target.multiprocessors
    if dy.is_column_major:
        width = 1  # neighbouring threads then read neighbouring addresses
    elif one_stage:
        width = max(2, min(32, packs // builder.target.multiprocessors), THREADS // max(rows, 1))
    else:
        width = 32
    width = min(packs, 1 << width.bit_length() - 1)
    height, across = THREADS // width, ceil_div(packs, width)
    down = min(ceil_div(rows, height * _DEPTH), MAX_GRID)
    if sums:
        down = 1 if one_stage else min(down, max(1, blocks_wanted // across))
    return Geometry((across, down, 1), (width, height, 1))


def _derive(
    builder: Builder,
    job: _Derivative,
    dbias: View | None,
    scale: Scalar,
    *,
    accumulate: bool,
    one_stage: bool = False,
) -> None:
    dy, saved, dz = job.dy, job.saved, job.dz
    lanes, sum_type = min(8, lanes_for(dy.dtype, job.dtype)), accumulator(job.dtype)
    geometry = _geometry(builder, dy, lanes, sums=dbias is not None, one_stage=one_stage)
    sums = dbias
    if dbias is not None and geometry.grid[1] > 1:
        sums = builder.scratch((geometry.grid[1], dbias.shape[1]), sum_type)
    is_last = sums is dbias
    signs = job.activation.sign_suffices
    constants: dict[str, Constant] = {
        "Source": dy.dtype,
        "Result": job.dtype,
        "Sum": sum_type,
        "Total": sum_type if sums is None else sums.dtype,
        "ALIGNED": all_aligned(filter(None, (dy, dz, None if signs else saved)), lanes),
        "LANES": lanes,
        "DEPTH": _DEPTH,
        "SIGNS": signs,
        "SAVED": saved is not None,
        "WRITES": dz is not None,
    }
    words = extent_words(dy.shape) + [w for v in (dy, saved, dz, sums) for w in matrix_words(v, dy)]
    words += [SLOPE, (scale if is_last else ONE).real, Word(int(accumulate and is_last))]
    parts = {f"the gradient of {job.activation.name}": saved, "column sums": sums}
    summary = " and ".join(name for name, present in parts.items() if present)
    written = [view for view in (dz, sums) if view]
    launch(
        builder,
        "derive",
        summary,
        geometry,
        words,
        constants,
        writes=written,
        activation=job.activation,
    )
    if sums is not None and not is_last:
        second = _Derivative(IDENTITY, sum_type, sums, None, None)
        _derive(builder, second, dbias, scale, accumulate=accumulate, one_stage=True)
