"""The routes of a network: each run of narrow layers is one kernel, or a product for each layer.

In a backward pass that goes layer by layer, the activation's derivative is applied either in the
epilogue of the GEMM that computes `dy` or in an elementwise kernel, whichever is faster.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from fuselt._dtypes import UINT8, DType
from fuselt._passes.activation_backward import ActivationBackward, activation_backward, sum_columns
from fuselt._passes.copy import copy
from fuselt._plan.builder import SCRATCH_FLOOR, Builder
from fuselt._plan.chooser import Route, take_cheapest
from fuselt._planner.product import plan_product
from fuselt._planner.routes import able_backends, choose
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.gradients import SAVED_OPERAND, Gradient
from fuselt._problem.network import Layer, Network, is_stored, row_pitch
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div, round_up, static, upper
from fuselt._problem.variables import ONE
from fuselt._problem.views import View

BY_LAYERS = "layer by layer"
_BAND_MULTIPLE = 256
# With a few rows the GPU waits for the host, which takes this long to launch each layer.
_LAYER_HOST_US = 4.0


def plan_network(builder: Builder, network: Network) -> None:
    """Add the steps that compute every layer's stored results and gradients."""
    bounds = [*_run_bounds(builder, network.layers)]
    with builder.scope():
        network = _with_scratch_in_turn(builder, network, [stop - 1 for stop in bounds[1:-1]])
        for start, stop in itertools.pairwise(bounds):
            with builder.scope():
                _plan_in_bands(builder, Network(network.layers[start:stop]))


def _run_bounds(builder: Builder, layers: Sequence[Layer]) -> Iterator[int]:
    """Yield where each run starts, and then the end. A run is as many layers as a kernel takes."""
    start = 0
    for stop in range(len(layers) + 1):
        longer = Network(tuple(layers[start : stop + 1]))
        if stop in (0, len(layers)) or not any(able_backends(builder.context, longer)):
            yield (start := stop)


def _row_bytes(view: View) -> int:
    return row_pitch(static(view.shape[-1]), view.dtype)


def _laid_over(memory: View, view: View) -> View:
    """Return a matrix like `view` at the start of `memory`, with aligned rows."""
    itemsize = view.dtype.itemsize
    return memory._replace(dtype=view.dtype).with_axes(view.shape, (_row_bytes(view), itemsize))


def _with_scratch_in_turn(builder: Builder, network: Network, indices: Sequence[int]) -> Network:
    """Store these layers' results, if they are unstored, in two ping-pong buffers."""
    outs = {i: out for i in indices if not is_stored(out := network.layers[i].problem.out)}
    for turn in ([*outs][::2], [*outs][1::2]):
        row_bytes = max((_row_bytes(outs[index]) for index in turn), default=0)
        memory = builder.dense_scratch((network.layers[0].problem.m, row_bytes), UINT8)
        for index in turn:
            network = network.storing(index, _laid_over(memory, outs[index]))
    return network


def _plan_in_bands(builder: Builder, run: Network) -> None:
    """Plan a run on as many rows at a time as there is scratch for.

    A weight's gradient is a separate GEMM, so each layer that has one must store its `dz`. The
    scratch for all of them is limited to twice the widest, which going layer by layer also needs.
    """
    rows = run.layers[0].problem.m
    needed = [_row_bytes(each.problem.out) for each in run.layers if _needs_scratch(each)]
    room = max(SCRATCH_FLOOR, 2 * max(needed, default=0) * upper(rows))
    bands = ceil_div(sum(needed) * upper(rows), room)
    if bands <= 1:
        _plan_run(builder, run)
        return
    builder.note("works in pieces, a range of rows at a time")
    summing = [_with_wide_sums(builder, layer) for layer in run.layers]

    def plan_band(start: int, stop: int) -> None:
        layers = (each.with_rows(lambda view: view.sliced(-2, start, stop)) for each in summing)
        with builder.scope():
            _plan_run(
                builder, Network(tuple(each._replace(continues_sums=start > 0) for each in layers))
            )

    height = round_up(ceil_div(static(rows), bands), _BAND_MULTIPLE)
    builder.for_each_range([*range(0, static(rows), height), static(rows)], plan_band)
    for layer, wide in zip(run.layers, summing, strict=True):
        for sums, out in ((wide.column_sums, layer.column_sums), (wide.dweight, layer.dweight)):
            if sums and out and sums is not out:
                copy(builder, sums, out, "a gradient, in its own type")


def _needs_scratch(layer: Layer) -> bool:
    return layer.dweight is not None and not is_stored(layer.problem.out)


def _with_wide_sums(builder: Builder, layer: Layer) -> Layer:
    """Return the layer with its sums over the rows in the accumulators' type."""

    def widened(view: View | None) -> View | None:
        dtype = layer.problem.accumulator
        return view and (view if view.dtype == dtype else builder.scratch(view.shape, dtype))

    return layer._replace(column_sums=widened(layer.column_sums), dweight=widened(layer.dweight))


def _plan_run(builder: Builder, run: Network) -> None:
    for index, layer in enumerate(run.layers):
        is_last, out = index == len(run.layers) - 1, layer.problem.out
        if _needs_scratch(layer) or (is_last and not is_stored(out)):
            run = run.storing(index, builder.scratch(out.shape, out.dtype))
    if len(run.layers) == 1:
        _plan_layer(builder, run.layers[0])
    else:
        host_us = _LAYER_HOST_US * len(run.layers)
        choose(builder, run, Route(BY_LAYERS, partial(_plan_by_layers, builder), extra_us=host_us))
    for layer in run.layers:
        if layer.dweight and layer.forward_input:
            dz, x, continues = layer.problem.out, layer.forward_input, layer.continues_sums
            plan_weight_gradient(builder, dz, x, layer.dweight, dz.dtype, continues=continues)


def plan_weight_gradient(
    builder: Builder, dz: View, x: View, dweight: View, dtype: DType, *, continues: bool = False
) -> None:
    """Add the steps that compute `dz.T @ x` in `dtype`. If it `continues`, add it to `dweight`."""
    epilogue = Epilogue.of(out=dweight)
    epilogue = epilogue.with_operands(c=dweight, beta=ONE) if continues else epilogue
    plan_product(builder, Problem(dz.transposed(), x.transposed(), dtype, epilogue, k_varies=True))


def _plan_by_layers(builder: Builder, run: Network) -> None:
    with builder.scope():
        for layer in _with_scratch_in_turn(builder, run, range(len(run.layers))).layers:
            _plan_layer(builder, layer)


def _plan_layer(builder: Builder, layer: Layer) -> None:
    def in_the_epilogue(problem: Problem) -> None:
        plan_product(builder, problem)
        if layer.column_sums:
            sum_columns(builder, problem.out, layer.column_sums, accumulates=layer.continues_sums)

    def in_a_pass(problem: Problem) -> None:
        """Store `dy`, and then make its gradient and the column sums in one launch."""
        gradient, epilogue, dz = problem.activation, problem.epilogue, problem.out
        assert isinstance(gradient, Gradient)
        parameters = {name: epilogue.operands[name] for name in gradient.of.parameters}
        with builder.scope():
            dy = builder.scratch(problem.product_shape, dz.dtype) if gradient.of.gated else dz
            plan_product(builder, problem.with_epilogue(Epilogue.of(out=dy)))
            job = ActivationBackward(
                gradient.of,
                gradient.result,
                dy,
                epilogue.array(SAVED_OPERAND),
                dz,
                layer.column_sums,
                accumulates=layer.continues_sums,
                parameters=parameters,
            )
            activation_backward(builder, job)

    problem, activation = layer.problem, layer.problem.activation
    routes: list[Route[Problem]] = [Route("gradient in the epilogue", in_the_epilogue)]
    if isinstance(activation, Gradient):
        routes = [] if activation.of.gated else routes
        routes.append(Route("gradient in a pass", in_a_pass))
    # The two routes round differently, so the row count must not choose between them.
    take_cheapest(builder, problem, routes[-1:] if builder.options.batch_invariant else routes)
