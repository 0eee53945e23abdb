"""Turns the list of backends into the chooser's routes, and applies the options and tuning."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fuselt._dtypes import COMPLEX64, FLOAT32
from fuselt._errors import UnsupportedError
from fuselt._plan.builder import (
    SCRATCH_ALIGNMENT,
    AnyProblem,
    Backend,
    Builder,
    Config,
    Context,
    OverBudgetError,
)
from fuselt._plan.calibration import is_calibrated
from fuselt._plan.chooser import NoRouteError, Route, ranked, take_cheapest
from fuselt._problem.network import Network
from fuselt._problem.problem import Problem
from fuselt._problem.quantized import QuantizedProblem

# The routes that are rewrites and not backends, and that a stored choice may name.
UNFUSED, QUANTIZING_FIRST, FULL_PRECISION = "unfused", "quantising x first", "full precision"
STORED_REWRITES = (UNFUSED, QUANTIZING_FIRST, FULL_PRECISION)

_Problem = TypeVar("_Problem", Problem, QuantizedProblem, Network)


def able_backends(context: Context, problem: AnyProblem | Network) -> Iterator[Backend[Any]]:
    """Yield the backends that can run `problem` and are allowed to, in the list's order."""
    epilogue, forced = problem.epilogue, context.forced
    if epilogue.reduction == "chain" and not context.options.allow_split_k:
        return  # a fused chain always uses split-K for its second GEMM
    for backend in context.backends:
        if (
            isinstance(problem, backend.problem_type)
            and (forced is None or backend.name == forced.name)
            and backend.name not in context.failed
            and (backend.can_save or not epilogue.saves)
            and (backend.can_reduce or not epilogue.reduction)
            and backend.declines(context, problem) is None
        ):
            yield backend
            if backend.is_general:
                return


def _emit(
    builder: Builder, backend: Backend[Any], config: Config, problem: AnyProblem | Network
) -> None:
    with builder.acting_as(backend.name):
        backend.emit(builder, problem, config)


def _routes_of(builder: Builder, backend: Backend[Any], problem: _Problem) -> list[Route[_Problem]]:
    """Return a route for the cheapest config of each of a backend's kernels."""
    context, key = builder.context, backend.key
    if (config := builder.choice.get(key)) is not None:
        return [Route(key, partial(_emit, builder, backend, config), configs=[config])]
    by_kernel: dict[str, list[tuple[float, Config]]] = {}
    for us, candidate in ranked(context.target, backend.candidates(context, problem)):
        by_kernel.setdefault(candidate.work.kernel, []).append((us, candidate.config))
    is_required = key in builder.choice or context.forced
    if not by_kernel and (backend.is_general or is_required):
        by_kernel[backend.name] = [(0, backend.Config())]
    routes: list[Route[_Problem]] = []
    for kernel, priced in by_kernel.items():
        (us, best), configs = priced[0], [config for _, config in priced]
        emit = partial(_emit, builder, backend, best)
        routes.append(Route(key, emit, us, configs, kernel.split()[0]))
    return routes


def _backend_routes(builder: Builder, problem: _Problem) -> list[Route[_Problem]]:
    """Return the routes on which one backend computes all of `problem`."""
    context: Context = builder.context
    backends = [*able_backends(context, problem)]
    routes = [route for backend in backends for route in _routes_of(builder, backend, problem)]
    if backends and backends[-1] is context.backends[-1]:  # the slow last resort never competes
        return routes[:-1] or routes
    return routes


def can_fuse(builder: Builder, problem: _Problem) -> bool:
    """Say whether some backend has a route for all of `problem`."""
    return bool(_backend_routes(builder, problem))


def choose(
    builder: Builder,
    problem: _Problem,
    rewrite: Route[_Problem] | None = None,
    adapt: Callable[[Route[_Problem]], Route[_Problem]] = lambda route: route,
) -> None:
    """Take the tuned route for `problem` if it has one, and otherwise the cheapest.

    The routes are the backends and any `rewrite`. `adapt` may wrap what each of them emits.
    """
    context, route_key = builder.context, _route_key(builder, problem)
    if route_key and _repeats_recent_route(builder, problem, route_key):
        return
    routes: list[Route[_Problem]] = _backend_routes(builder, problem)
    if not routes:
        if rewrite is None:
            assert context.forced is not None  # or else the last backend would have a route
            reason = context.forced.declines(context, problem)
            raise UnsupportedError(f"backend={context.forced.name!r} {reason}; use backend='auto'")
        adapt(rewrite).emit(problem)
        return
    choice = builder.choice
    is_tunable = _is_tunable(context) and not builder.is_dry
    if is_tunable and not isinstance(problem, Network) and (tuned := context.tuned_choice(problem)):
        builder.note("follows a tuned choice")
        with builder.following(choice := tuned):
            routes = _backend_routes(builder, problem)
    # A forced backend fuses all that it can. Under batch_invariant the estimates must not decide
    # either, since they depend on the row count.
    if context.forced or context.options.batch_invariant:
        choice = {routes[0].name: None, **choice}
    elif _offers_full_precision(context, problem):
        routes.append(Route(FULL_PRECISION, partial(_at_full_precision, builder)))
    if rewrite is not None:
        routes.append(rewrite)
    with builder.following(choice):
        taken = take_cheapest(builder, problem, [adapt(route) for route in routes])
    if route_key:
        builder.recent_routes.append((route_key, choice, taken))


def _route_key(builder: Builder, problem: AnyProblem | Network) -> object:
    """Return all that a product's route depends on, or None if it must be chosen afresh.

    A large reduction has thousands of pieces that differ only in where they start.
    """
    if builder.is_dry or not isinstance(problem, Problem):
        return None
    anywhere = problem.mapped(lambda view: view._replace(offset=view.offset % SCRATCH_ALIGNMENT))
    return anywhere, builder.context, builder.choice


def _repeats_recent_route(builder: Builder, problem: _Problem, route_key: object) -> bool:
    """Take the route of an earlier product that had the same key, and say whether there was one."""
    for earlier, choice, route in builder.recent_routes:
        if earlier == route_key:
            with (
                suppress(NoRouteError, OverBudgetError),
                builder.scope(),
                builder.following(choice),
            ):
                route.emit(problem)
                return True
            break
    return False


def _offers_full_precision(context: Context, problem: AnyProblem | Network) -> bool:
    """Say whether full float32 should compete although the options permit TF32 or bf16x3.

    It can be faster, since it reads layouts that the others must copy. Only calibrated estimates
    are accurate enough to tell when.
    """
    return (
        context.options.fp32_precision != "ieee"
        and isinstance(problem, Problem)
        and problem.dtype in (FLOAT32, COMPLEX64)
        and is_calibrated(context.target)
    )


def _at_full_precision(builder: Builder, problem: _Problem) -> None:
    options = replace(builder.options, fp32_precision="ieee")
    with builder.under(replace(builder.context, options=options, tuned_choice=lambda _: {})):
        if not can_fuse(builder, problem):
            raise NoRouteError
        choose(builder, problem)


def _is_tunable(context: Context) -> bool:
    if context.failed or context.saves_memory or context.options.batch_invariant:
        return False
    return context.forced is None or context.forced.is_tunable
