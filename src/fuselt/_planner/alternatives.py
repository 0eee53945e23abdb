"""Plans one problem on each of its likely routes, for the tuner."""

from collections.abc import Iterator
from dataclasses import replace

from fuselt._plan.builder import (
    AnyProblem,
    BackendError,
    Builder,
    Choice,
    Context,
    DryRun,
    OverBudgetError,
)
from fuselt._plan.steps import Plan
from fuselt._planner.product import plan_without_regrouping
from fuselt._planner.quantized import plan_quantized
from fuselt._problem.problem import Problem


def _plan(builder: Builder, problem: AnyProblem) -> None:
    if isinstance(problem, Problem):
        plan_without_regrouping(builder, problem)
    else:
        plan_quantized(builder, problem)


def plan_alone(context: Context, problem: AnyProblem, choice: Choice) -> Plan | None:
    """Return the plan of one problem under `choice`, or None if that route fails to make one."""
    builder = Builder(replace(context, tuned_choice=lambda _: {}), choice=choice)
    try:
        _plan(builder, problem)
    except (BackendError, OverBudgetError):
        return None
    return builder.build()


def dry_run_alone(context: Context, problem: AnyProblem, choice: Choice) -> DryRun | None:
    """Return what `plan_alone` would launch. The problem's sizes must be static."""
    builder = Builder(context, choice=choice)
    try:
        return builder.dry_run(lambda: _plan(builder, problem))
    except OverBudgetError:
        return None


def next_choices(dry_run: DryRun, choice: Choice, configs: int) -> Iterator[Choice]:
    """Yield `choice` extended by each route at the first fork that it leaves open.

    A backend's route is yielded with each of its cheapest `configs` configs.
    """
    for route in dry_run.forks[0] if dry_run.forks else ():
        yield from ({**choice, route.name: config} for config in route.configs[:configs])
