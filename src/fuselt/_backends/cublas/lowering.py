"""The rewrites that bring any problem to calls that cuBLAS can take.

The stages run in this order: cut what is too large to index, merge the batch axes into one, choose
between IEEE float32 and bf16x3, and align the matrices. A stage that has several ways to do its job
gives them to the chooser as routes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from fuselt._backends.cublas import interleaving, limits, padding
from fuselt._backends.cublas.algorithms import DefectiveTypeError, NoAlgorithmError
from fuselt._backends.cublas.config import LibraryConfig
from fuselt._backends.cublas.fusion import add_library_call
from fuselt._backends.cublas.widening import run_in_wider_type
from fuselt._plan.builder import Builder, OverBudgetError
from fuselt._plan.chooser import Route, take_cheapest
from fuselt._plan.precision import INVARIANT_ROWS
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.problem import Axis, Problem
from fuselt._problem.sizes import static
from fuselt._problem.views import VECTOR_BYTES, View, dense_strides
from fuselt._rewrites import bf16x3
from fuselt._rewrites.batches import simplify_batches
from fuselt._rewrites.gating import gate_in_a_pass
from fuselt._rewrites.pieces import axis_to_save_scratch, cut, cut_in_half


@dataclass(frozen=True)
class Lowering:
    """Plans problems on cuBLAS under one config."""

    builder: Builder
    config: LibraryConfig
    is_lt: bool  # True for cuBLASLt, and False for plain gemm

    def _with(self, *, is_padded: bool | None) -> "Lowering":
        return replace(self, config=self.config._replace(is_padded=is_padded))

    def emit(self, problem: Problem) -> None:
        """Plan a problem whole if that is possible, and otherwise in halves."""
        builder, problem = self.builder, simplify_batches(problem)
        try:
            with builder.scope():
                if problem.activation.gated:
                    gate_in_a_pass(builder, problem, self.emit)
                elif (axis := limits.axis_past_limits(builder, problem)) is not None:
                    builder.note("works in pieces that cuBLAS can index")
                    cut_in_half(builder, problem, axis, self.emit)
                else:
                    self._with_one_batch_axis(problem)
        except DefectiveTypeError as error:
            for defect in error.defects:
                defect.record(builder)
            # The matrices are copied to the wider type anyway, so padding them costs nothing.
            run_in_wider_type(builder, problem, self._with(is_padded=True).emit)
        except NoAlgorithmError:
            if (axis := limits.axis_of_refused_int8(builder, problem)) is None:
                raise
            cut_in_half(builder, problem, axis, self.emit)
        except OverBudgetError:
            if problem.activation.gated and axis_to_save_scratch(builder, problem) in ("n", "k"):
                last_resort = builder.context.backends[-1]  # even one row needs too much scratch
                with builder.acting_as(last_resort.name):
                    last_resort.emit(builder, problem, last_resort.Config())
            else:
                self._in_halves(problem, self.emit)

    def _in_halves(self, problem: Problem, plan: Callable[[Problem], None]) -> None:
        axis = axis_to_save_scratch(self.builder, problem)
        if problem.size_of(axis) == 1:
            raise OverBudgetError
        self.builder.note("works in pieces, to bound its scratch")
        cut_in_half(self.builder, problem, axis, plan)

    def _route(self, name: str, plan: Callable[[Problem], None]) -> Route[Problem]:
        """Return a route that halves the problem until `plan` fits the scratch budget."""

        def emit(problem: Problem) -> None:
            try:
                with self.builder.scope():
                    plan(simplify_batches(problem))
            except OverBudgetError:
                self._in_halves(problem, emit)

        return Route(name, emit)

    def _with_one_batch_axis(self, problem: Problem) -> None:
        """Copy the arrays whose batch axes do not merge into one, or loop over an axis."""
        routes = [self._route("copied", self._in_some_precision)]
        if (axis := limits.axis_to_loop_over(problem)) is not None:
            routes += [Route("looped", partial(self._looped, axis))]
        take_cheapest(self.builder, problem, routes)

    def _looped(self, axis: Axis, problem: Problem) -> None:
        cut(self.builder, problem, axis, [*range(static(problem.size_of(axis)) + 1)], self.emit)

    def _in_some_precision(self, problem: Problem) -> None:
        context = self.builder.context
        if not self.is_lt or context.saves_memory or not bf16x3.is_allowed(context, problem):
            self._in_some_form(problem)
            return
        split = partial(bf16x3.run_as_bf16x3, self.builder, plan=self._with(is_padded=True).emit)
        routes = [self._route("ieee", self._in_some_form), self._route("bf16x3", split)]
        nominal = _at_invariant_rows(problem) if context.options.batch_invariant else None
        take_cheapest(self.builder, problem, routes, priced_as=nominal)

    def _in_some_form(self, problem: Problem) -> None:
        """Run misaligned matrices as they are, or align them for the tensor-core kernels.

        They can be aligned by padded copies, by a separate GEMM for the last few columns, or by one
        GEMM for each alignment of the result's rows (see interleaving.py).
        """
        context, is_padded = self.builder.context, self.config.is_padded
        is_required = padding.is_required(context.options, problem)
        if is_required or not (
            padding.may_gain(context, problem) if is_padded is None else is_padded
        ):
            self._in_form(problem, is_padded=is_required)
            return
        form = padding.gemm_form(context.options, problem, is_padded=True)
        routes = [self._route("padded", partial(self._in_form, is_padded=True))]
        if padding.can_split_off_odd_columns(problem, form):
            routes += [Route("odd columns apart", self._with_odd_columns_apart)]
        if is_padded is None:
            routes += [self._route("unpadded", partial(self._in_form, is_padded=False))]
            if self.is_lt and self.config.may_interleave and interleaving.applies(problem, form):
                routes += [Route("interleaved", self._interleaved)]
        take_cheapest(self.builder, problem, routes)

    def _in_form(self, problem: Problem, *, is_padded: bool) -> None:
        form = padding.gemm_form(self.builder.options, problem, is_padded=is_padded)
        if is_padded and padding.copies_needed(problem, form):
            self.builder.note(
                "sizes and addresses are padded to 16 bytes, as the fast kernels need"
            )
        add_library_call(self.builder, problem, form, self.config, is_lt=self.is_lt)

    def _with_odd_columns_apart(self, problem: Problem) -> None:
        self.builder.note("the odd last columns are done apart, so that the weight is not copied")
        n = static(problem.n)
        aligned = n - n % (VECTOR_BYTES // problem.dtype.itemsize)
        self._with(is_padded=True).emit(problem.piece("n", 0, aligned))
        self._with(is_padded=None).emit(problem.piece("n", aligned, n))

    def _interleaved(self, problem: Problem) -> None:
        classes, edges = interleaving.rewrite(self.builder, problem)
        for piece in classes:
            self._with(is_padded=False).emit(piece)
        for piece in edges:
            self._with(is_padded=True).emit(piece)


def _at_invariant_rows(problem: Problem) -> Problem:
    """Return a dense GEMM of `INVARIANT_ROWS` rows and no epilogue, with the problem's N and K."""
    _, n, k = problem.max_mnk
    shapes = {"a": (INVARIANT_ROWS, k), "b": (n, k), "out": (INVARIANT_ROWS, n)}
    a, b, out = (
        View(name, problem.dtype, shape, dense_strides(shape, problem.dtype.itemsize))
        for name, shape in shapes.items()
    )
    return Problem(a, b, problem.dtype, Epilogue.of(out=out))
