"""Dividing a problem between one cuBLAS call and one elementwise kernel that does the rest.

`z` is the pre-activation: the scaled product plus `c` and the bias. "Plain gemm" is cuBLAS's
`cublasGemmEx`, as opposed to `cublasLtMatmul`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from fuselt import lt
from fuselt._backends.cublas import defects
from fuselt._backends.cublas.algorithms import DefectiveTypeError, NoAlgorithmError, UnfaithfulError
from fuselt._backends.cublas.config import LibraryConfig
from fuselt._backends.cublas.emulation import choose_arithmetic
from fuselt._backends.cublas.exact_sizes import ExactAlgorithms, is_worth_a_query
from fuselt._backends.cublas.gemm import Gemm, GemmAxis
from fuselt._backends.cublas.layouts import (
    layout_of,
    library_matrix,
    library_vector,
    overlaps_in_batches,
    without_copy,
)
from fuselt._backends.cublas.options import (
    has_scale_modes,
    library_compute_type,
    reduction_mask,
    sm_count_target,
    workspace_limit,
)
from fuselt._backends.cublas.padding import GemmForm
from fuselt._backends.cublas.step import Addresses, LibraryStep
from fuselt._backends.cublas.work import gemm_work, likely_loses_nan
from fuselt._dtypes import FLOAT8S, FLOAT32, FLOAT64, HALVES, DType
from fuselt._passes.apply_epilogue import apply_epilogue
from fuselt._passes.copy import copy
from fuselt._plan.builder import Builder
from fuselt._plan.chooser import Route, take_cheapest
from fuselt._plan.precision import sum_type
from fuselt._problem.activations import GELU_TANH, IDENTITY, RELU, Activation
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.problem import Problem
from fuselt._problem.variables import ONE, ZERO
from fuselt._problem.views import VECTOR_BYTES, View

LIBRARY_ACTIVATIONS: dict[Activation, lt.Epilogue] = {
    RELU: lt.Epilogue.RELU,
    GELU_TANH: lt.Epilogue.GELU,
}
# The operands of `z` that cuBLASLt can take.
_LIBRARY_OPERANDS = {"out", "c", "bias", "row_scale", "column_scale", "alpha", "beta"}
_GEMM_WORKSPACE = 8 << 20  # plain gemm does not report its needs, and gains little from more


class Fused(IntEnum):
    """How much of the problem the cuBLAS call does. One elementwise kernel does the rest."""

    PRODUCT = 0  # only the product, stored in the accumulator's type to avoid early rounding
    Z = 1  # all of `z`: the scales, alpha, c and the bias too
    EPILOGUE = 2  # `z`, and then either the activation or the residual
    IN_PLACE = 3  # as EPILOGUE, but the residual may share the result's memory (C is D)


_LEVEL_NAMES = {
    Fused.Z: "the scales, bias or C",
    Fused.EPILOGUE: "the epilogue",
    Fused.IN_PLACE: "the epilogue",
}


def add_library_call(
    builder: Builder, problem: Problem, form: GemmForm, config: LibraryConfig, *, is_lt: bool
) -> None:
    """Add one cuBLAS call on the matrices in `form`, with any elementwise kernels around it."""
    add = partial(_add_call, builder, form=form, config=config, is_lt=is_lt)
    if problem.dtype != FLOAT64:
        add(problem, uses_epilogues=is_lt and problem.dtype in (*HALVES, FLOAT32, *FLOAT8S))
        return
    # cuBLASLt's float64 kernels with an epilogue are slower, so they pay only on small products.
    routes: list[Route[Problem]] = [Route("bare", partial(add, uses_epilogues=False))]
    has_epilogue = problem.activation is RELU or (
        problem.activation is IDENTITY and "bias" in problem.epilogue
    )
    if is_lt and has_epilogue and not builder.options.batch_invariant:
        routes += [Route("with its epilogue", partial(add, uses_epilogues=True))]
    take_cheapest(builder, problem, routes)


def _add_call(
    builder: Builder,
    problem: Problem,
    *,
    form: GemmForm,
    config: LibraryConfig,
    is_lt: bool,
    uses_epilogues: bool,
) -> None:
    """Copy the matrices to `form` if needed, then fuse as much as cuBLAS computes correctly."""
    dtype = problem.dtype
    a_type, b_type = (problem.a.dtype, problem.b.dtype) if dtype in FLOAT8S else (dtype, dtype)
    a = library_matrix(builder, "x", problem.a, a_type, form.a)
    b = library_matrix(builder, "the weight", problem.b, b_type, form.b)
    fusion = _Fusion(builder, problem, form, config, is_lt, uses_epilogues, a, b)
    if problem.activation not in (IDENTITY, *LIBRARY_ACTIVATIONS):
        builder.note(f"cuBLAS has no {problem.activation.name}; an elementwise kernel applies it")
    *levels, least = fusion.levels()
    for level in levels:
        try:
            with builder.scope():
                fusion.add(level)
        except UnfaithfulError as error:
            builder.note(str(error))
        except NoAlgorithmError:
            if builder.options.batch_invariant:
                raise  # other row counts may have an algorithm, and would then get different bits
            builder.note(f"cuBLASLt has no algorithm that fuses {_LEVEL_NAMES[level]}")
        else:
            return
    fusion.add(least)


@dataclass
class _Fusion:
    """One problem whose matrices are ready for cuBLAS, to be planned at some level of fusion."""

    builder: Builder
    problem: Problem
    form: GemmForm
    config: LibraryConfig
    is_lt: bool  # True for cuBLASLt, and False for plain gemm
    uses_epilogues: bool  # whether cuBLASLt's bias and activation epilogues may be tried
    a: View  # `a` and `b` are already in `form`
    b: View

    def levels(self) -> Iterator[Fused]:
        """Yield the levels that cuBLAS may be able to reach, the highest first."""
        has_residual, may_round_z = "residual" in self.problem.epilogue, self.problem.may_round_z
        if self._can_form_z():
            if self._can_fuse_all():
                if has_residual:
                    yield Fused.IN_PLACE
                # In place, cuBLAS may round `z` early. Where that is allowed, IN_PLACE suffices.
                if not (has_residual and may_round_z):
                    yield Fused.EPILOGUE
            if may_round_z:
                yield Fused.Z
        yield Fused.PRODUCT

    @property
    def _has_epilogues(self) -> bool:
        """Whether cuBLASLt may add the bias and apply the activation."""
        # For FP8 inputs and a float32 result, cuBLASLt would need a bfloat16 bias.
        lacks_bias_type = self.problem.dtype in FLOAT8S and self.problem.out.dtype not in HALVES
        return self.uses_epilogues and not lacks_bias_type

    @property
    def _would_expand_in_vain(self) -> bool:
        """Whether a broadcast `c` or residual is cheaper to add afterwards than to expand to C."""
        problem = self.problem
        addends = filter(None, map(problem.epilogue.array, ("c", "residual")))
        repeats = any(view.without_repeats().shape[-2:] != view.shape[-2:] for view in addends)
        is_wide = problem.out.dtype == problem.accumulator
        return is_wide and repeats and not self.builder.options.batch_invariant

    def _can_form_z(self) -> bool:
        """Return True if cuBLAS can compute all of `z` and round it once to the result's type."""
        problem, epilogue = self.problem, self.problem.epilogue
        results = [sum_type(self.builder.options, problem)]
        if self.is_lt:
            results += HALVES if problem.dtype in FLOAT8S else []
            results += [problem.dtype] if problem.dtype in HALVES else []
        elif problem.out.dtype in HALVES and problem.out.dtype not in results:
            defects.GEMM_ROUNDS_EARLY.record(self.builder)
        if problem.out.dtype not in results or epilogue.alpha_is_zero:
            return False
        if not _LIBRARY_OPERANDS.issuperset(epilogue.up_to_z(problem.out).operands):
            return False
        if epilogue.is_scaled and not self._can_scale():
            return False
        if "c" in epilogue and self._would_expand_in_vain:
            return False
        # For a column-major result, `add` passes the bias as C, which leaves no place for `c`.
        needs_two_cs = self.form.out_is_column_major and "c" in epilogue
        return "bias" not in epilogue or (self._has_epilogues and not needs_two_cs)

    def _can_fuse_all(self) -> bool:
        """Return True if cuBLASLt can also do what follows `z`, and that saves a launch."""
        epilogue, form, options = self.problem.epilogue, self.form, self.builder.options
        later = set(epilogue.from_z().operands) - {"out"}
        if epilogue.activation is IDENTITY:  # the residual would be cuBLAS's C
            has_c = "c" in epilogue or ("bias" in epilogue and form.out_is_column_major)
            return later == {"residual"} and not (
                has_c or options.batch_invariant or self._would_expand_in_vain
            )
        # If a kernel must copy the result to `out`, it can apply the activation for free. But it
        # rounds differently, which `batch_invariant` forbids.
        is_copied_back = without_copy(epilogue.out, epilogue.out.dtype, form.out) is None
        return (
            epilogue.activation in LIBRARY_ACTIVATIONS
            and self._has_epilogues
            and self.config.fuses_activation
            and not later
            and (options.batch_invariant or not is_copied_back)
        )

    @property
    def _scaling(self) -> lt.MatrixScale:
        scales = filter(None, map(self.problem.epilogue.array, ("row_scale", "column_scale")))
        is_vector = any(any(view.strides) for view in scales)
        return lt.MatrixScale.OUTER_VEC_32F if is_vector else lt.MatrixScale.SCALAR_32F

    def _can_scale(self) -> bool:
        if self.problem.dtype not in FLOAT8S or self.problem.batch_shape:
            return False
        if not all(name in self.problem.epilogue for name in ("row_scale", "column_scale")):
            return False
        if self.builder.options.batch_invariant:
            return False  # whether and how cuBLASLt takes the scales depends on the row count
        return has_scale_modes(self.builder.target) or self._scaling == lt.MatrixScale.SCALAR_32F

    def add(self, level: Fused) -> None:
        """Add the call, the copies that it needs, and the kernel that does the rest."""
        builder, problem, form = self.builder, self.problem, self.form
        whole, nothing = problem.epilogue, Epilogue.of(out=problem.out)
        fused, rest = {
            Fused.PRODUCT: (nothing, whole),
            Fused.Z: (whole.up_to_z(problem.out), whole.from_z()),
        }.get(level, (whole, nothing))
        summed_in = sum_type(builder.options, problem)
        d = self._destination(rest, summed_in if level == Fused.PRODUCT else problem.out.dtype)

        bias, beta = fused.array("bias"), fused.scalar("beta", ONE)
        c = fused.array("c") or fused.array("residual")
        if bias is not None and form.out_is_column_major:  # cuBLASLt's bias would run along M
            c, bias = bias, None
        # cuBLAS adds in a different order when C is D, and the bits must not depend on the layout.
        c_may_be_d = level == Fused.IN_PLACE or (
            d.dtype == summed_in and not builder.options.batch_invariant
        )
        added = d if c is None else self._as_c(c, d, may_be_d=c_may_be_d)

        # cuBLAS is column-major. For a row-major result it computes the transpose, so its A is
        # our `b` and its m is our N.
        operands = [(self.b, form.b_is_column_major), (self.a, form.a_is_column_major)]
        first, second = reversed(operands) if form.out_is_column_major else operands
        (library_a, a_by_columns), (library_b, b_by_columns) = first, second
        addresses = Addresses(library_a.address, library_b.address, added.address, d.address)
        flags = LIBRARY_ACTIVATIONS.get(fused.activation, 0)
        if bias is not None:
            if bias.alignment(slice(0)) < VECTOR_BYTES:
                defects.UNALIGNED_BIAS.record(builder)
            vector = library_vector(builder, "the bias", bias, d.dtype, form.n)
            addresses, flags = addresses._replace(bias=vector.address), flags | lt.Epilogue.BIAS
        scaling = self._scaling if fused.is_scaled else None
        if scaling is not None:
            addresses = self._with_scales(addresses)
        elif problem.block_scales:
            scaling, (of_a, of_b) = lt.MatrixScale.BLK128x128_32F, problem.block_scales
            addresses = addresses._replace(a_scale=of_b.address, b_scale=of_a.address)

        matrices = (first, second, (added, form.out_is_column_major), (d, form.out_is_column_major))
        a_layout, b_layout, c_layout, d_layout = filter(
            None, (layout_of(*each) for each in matrices)
        )
        options, may_come_late = builder.options, "residual" in fused and problem.may_round_z
        gemm = Gemm(
            transa=not a_by_columns,
            transb=b_by_columns,
            a=a_layout,
            b=b_layout,
            c=c_layout,
            d=d_layout,
            batches=problem.batches,
            compute_type=library_compute_type(builder.context, problem),
            scale_type=summed_in,
            epilogue=lt.Epilogue(flags or lt.Epilogue.DEFAULT),
            addend=None if c is None else "residual" if may_come_late else "c",
            c_is_d=c is not None and added.address == d.address,
            scaling=scaling,
            fast_accumulation=options.fp8_fast_accumulation
            and problem.dtype in FLOAT8S
            and not problem.block_scales,
            sm_count_target=sm_count_target(builder.context),
            reduction_mask=reduction_mask(options, problem),
            workspace_limit=workspace_limit(builder.context),
        )
        row_axis: GemmAxis = "k" if problem.k_varies else "m" if form.out_is_column_major else "n"
        if builder.is_dry:
            if likely_loses_nan(gemm):
                raise UnfaithfulError
            builder.charge(gemm_work(builder.target, gemm))
        else:
            gemm, algorithm, exact = self._with_algorithm(gemm, row_axis)
            step = LibraryStep(
                backend=builder.backend,
                writes=frozenset({d.buffer}),
                compute_type=gemm.compute_type,
                gemm=gemm,
                addresses=addresses,
                alpha=fused.scalar("alpha", ONE),
                beta=ZERO if c is None else beta,
                algorithm=algorithm,
                row_axis=row_axis,
                exact_algorithms=exact,
            )
            builder.add(step)
        if not rest.only_converts or d.address != problem.out.address:
            product = d._replace(shape=problem.product_shape)
            apply_epilogue(builder, rest, product, problem.accumulator)

    def _with_algorithm(
        self, gemm: Gemm, row_axis: GemmAxis
    ) -> tuple[Gemm, lt.Algorithm | None, ExactAlgorithms | None]:
        """Return the GEMM as it will run, its algorithm, and any algorithms for exact sizes."""
        builder, tuned = self.builder, self.config.algorithm
        if not self.is_lt:
            return _steered(builder, gemm), None, None
        chosen, algorithm = choose_arithmetic(builder, gemm, row_axis, tuned)
        if chosen is gemm and not tuned and is_worth_a_query(builder.context, gemm):
            return gemm, algorithm, ExactAlgorithms(builder.context, gemm, algorithm)
        return chosen, algorithm, None

    def _destination(self, rest: Epilogue, dtype: DType) -> View:
        """Return `out` if cuBLAS can write there and `rest` does not read it; else scratch."""
        form, out = self.form, self.problem.out
        direct = without_copy(out, dtype, form.out)
        if direct and all(view != out for name, view in rest.arrays() if name != "out"):
            return direct
        shape = (*self.problem.batch_shape, form.m, form.n)
        return self.builder.scratch(shape, dtype, column_major=form.out_is_column_major)

    def _as_c(self, c: View, d: View, *, may_be_d: bool) -> View:
        """Return `c` as cuBLAS's C: in place, or as a copy. With `may_be_d`, the copy goes in D."""
        builder, form = self.builder, self.form
        direct = None if overlaps_in_batches(builder, c) else without_copy(c, d.dtype, form.out)
        if direct and (may_be_d if direct.address == d.address else self.is_lt):
            return direct
        if c.shape != c.without_repeats().shape and defects.BROADCAST_C.affects(builder.target):
            defects.BROADCAST_C.record(builder)
        if not may_be_d:
            if d.dtype != sum_type(builder.options, self.problem):
                defects.ROUNDS_BEFORE_ADDING.record(builder)
            d = builder.scratch(d.shape, d.dtype, column_major=form.out_is_column_major)
        copy(builder, c, d, "C or the residual, for cuBLAS to add to")
        return d

    def _with_scales(self, addresses: Addresses) -> Addresses:
        rows, columns = map(self.problem.epilogue.array, ("row_scale", "column_scale"))
        assert rows is not None
        assert columns is not None
        rows, lengths = rows.transposed(), (self.form.n, self.form.m)
        if self._scaling == lt.MatrixScale.SCALAR_32F:
            rows, columns = (view.with_axes((1, 1), (0, 0)) for view in (rows, columns))
            lengths = (1, 1)
        a_scale = library_vector(self.builder, "the weight's scales", columns, FLOAT32, lengths[0])
        b_scale = library_vector(self.builder, "x's scales", rows, FLOAT32, lengths[1])
        return addresses._replace(a_scale=a_scale.address, b_scale=b_scale.address)


def _steered(builder: Builder, gemm: Gemm) -> Gemm:
    """Steer plain gemm, which hides its algorithm, away from the defects that it could hit."""
    gemm = gemm._replace(workspace_limit=min(gemm.workspace_limit, _GEMM_WORKSPACE))
    for defect in defects.spoiling(builder.target, gemm, None):
        defect.record(builder)
        if defect.needs_upgrade:
            raise DefectiveTypeError(gemm, [defect])
        if defect is defects.SPLIT_K_TAIL:
            gemm = gemm._replace(workspace_limit=0)  # without a workspace, it cannot split K
    return gemm
