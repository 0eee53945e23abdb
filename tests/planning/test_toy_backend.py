"""A backend is one folder and one entry in the list. All else follows from those."""

import os
import shutil
import textwrap
from pathlib import Path

import pytest

import fuselt
from support import each, run_python

HERE = Path(__file__).parent
PREAMBLE = """
import pytest

import fuselt
from fuselt._backends.toy import Toy
from support import *
from support.planning import *
"""


def copy_with_toy(folder):
    package, ignore = folder / "fuselt", shutil.ignore_patterns("__pycache__", "*.c")
    shutil.copytree(Path(fuselt.__file__).parent, package, ignore=ignore)
    shutil.copytree(HERE / "toy", package / "_backends" / "toy", ignore=ignore)
    listing, start = package / "_backends" / "__init__.py", "BACKENDS: list[Backend[Any]] = [\n"
    before, after = listing.read_text().split(start)
    listing.write_text(f"{before}from fuselt._backends import toy\n{start}    toy.Toy(),\n{after}")
    return folder


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return copy_with_toy(tmp_path_factory.mktemp("with_toy"))


def run_in(copy, code, **environment):
    """Run `code`, whose assertions must hold, on a copy of the package."""
    path = filter(None, [str(copy), str(HERE.parent), os.environ.get("PYTHONPATH")])
    run_python(PREAMBLE + textwrap.dedent(code), PYTHONPATH=os.pathsep.join(path), **environment)


def test_without_its_entry_it_is_unknown():
    with pytest.raises(ValueError, match="toy"), fuselt.options(backend="toy"):
        pass


def test_it_plans_where_it_is_forced_chosen_or_estimated_to_win(copy):
    code = """
        forced = plan_linear(64, 512, 96, activation="swiglu", backend="toy")
        assert (forced.backend, names(forced), forced.scratch_bytes) == ("toy", ["toy"], 0)

        (chosen,) = plan_linear(64, 512, 96, choose={"toy": Toy.Config(128)}).steps
        assert (chosen.backend, chosen.shape.block) == ("toy", (128, 1, 1))

        (winner,) = plan_linear(64, 13, 96).steps
        assert (winner.backend, winner.shape.block) == ("toy", (64, 1, 1))
        assert plan_linear(64, 512, 96).backend != "toy"
    """
    run_in(copy, code)


def test_what_it_declines_is_refused_with_its_reason_or_left_to_the_others(copy):
    code = """
        a, b = array(3, 64, 13), array(3, 13, 96)
        with pytest.raises(fuselt.UnsupportedError, match="backend='toy' takes no batches; use"):
            plan_matmul(a, b, backend="toy")
        assert plan_matmul(a, b).backend == "direct"
    """
    run_in(copy, code)


def test_the_tuner_lists_its_candidates(copy):
    code = """
        from fuselt._tuning.keys import stand_in_for
        from fuselt._tuning.tuner import candidate_plans

        problem = stand_in_for(*problems_of(plan_linear, 64, 13, 96)).problem
        found = [
            (choice, plan.steps[0].shape.block[0])
            for choice, plan in candidate_plans(Script(), fuselt.get_options(), problem)
            if plan.backend == "toy"
        ]
        assert found == [({}, 64), *(({"toy": Toy.Config(n)}, n) for n in (32, 128))], found
    """
    run_in(copy, code)


def test_the_tuning_file_keeps_its_config(copy, tmp_path):
    code = """
        from fuselt._tuning.store import Store

        folder = fuselt.get_options().tuning_cache
        Store(folder).put("section", "problem", {"toy": Toy.Config(64)})
        choice = Store(folder).get("section", "problem")
        assert (choice, type(choice["toy"])) == ({"toy": Toy.Config(64)}, Toy.Config)

        file = folder / "tuning.json"
        file.write_text(file.read_text().replace("64", '"many"'))
        assert Store(folder).get("section", "problem") is None
    """
    run_in(copy, code, FUSELT_TUNING_CACHE=tmp_path)


def test_the_environment_the_tests_and_fuselt_check_know_it(copy):
    code = """
        from fuselt._cli import check, main

        assert fuselt.get_options().backend == "toy"
        assert "toy" in DEVICES

        checked = []
        check.current_gpu = lambda: None
        check._outcomes = lambda backends: checked.extend(backends) or []
        main(["check"])
        assert checked == [*DEVICES, "host"], checked
    """
    run_in(copy, code, FUSELT_BACKEND="toy")


def test_its_kernel_compiles_with_any_epilogue(copy):
    code = """
        from fuselt._jit.compiler import compile_kernel
        from fuselt._operations.training import Forward
        from fuselt._problem.activations import ACTIVATIONS

        arrays = {"x": array(64, 13), "weight": array(96, 13), "bias": array(96)}
        plans = [plan_call(Forward(ACTIVATIONS[name]), arrays) for name in ("relu", "swiglu")]
        for plan in [plan_linear(64, 13, 96, float32, activation="gelu"), *plans]:
            (step,) = plan.steps
            image = compile_kernel(step.kernel, HOPPER.capability)
            assert image.startswith(b"\\x7fELF") and b"fuselt_toy" in image
    """
    run_in(copy, code)


def test_it_is_passed_over_once_it_has_failed(copy):
    code = """
        from fuselt._dispatch import fallback
        from fuselt._operations.linear import Layer
        from fuselt._plan.builder import BackendError
        from fuselt._problem.activations import IDENTITY

        arrays = {"x": array(64, 13), "weight": array(96, 13)}
        call, _, _ = inspect(Layer(IDENTITY, None, False), arrays, exact=NOT_ROWS)
        attempt = fallback.Attempt(call)
        (step,) = plan_with_fallback(attempt, 64).plan.steps
        assert step.backend == "toy"

        fallback.is_intact = lambda stream: True
        retry = attempt.after_failure(RuntimeError("it did not launch"), step.backend, 0)
        with pytest.warns(fuselt.FallbackWarning, match="did not launch; running on the direct"):
            plan_with_fallback(retry, 64).announce()

        def fail(*_):
            raise BackendError("toy")

        Toy.emit = fail
        with pytest.warns(fuselt.FallbackWarning, match="'toy' cannot.* running on the direct"):
            plan_with_fallback(attempt, 64).announce()
    """
    run_in(copy, code)


@pytest.mark.gpu
@each("activation", [None, "relu", "swiglu"])
def test_it_gives_the_right_values(copy, activation):
    code = f"""
        toy, activation = Backend("toy"), {activation!r}
        with toy.forced():
            for rows in (33, 40):
                x, weight, bias = layer(rows, 21, 38, float16)
                like_y = integers(result_shape((rows, 38), activation), float16)
                check_linear(toy, x, weight, bias, activation=activation, residual=like_y)
                check_vjp(toy, x, weight, bias, like_y, activation=activation)
            found = fuselt.explain(fuselt.linear, *toy.put_all(x, weight), activation=activation)
        assert (found.backend, found.fused) == ("toy", True)
    """
    run_in(copy, code)


@pytest.mark.gpu
def test_a_call_survives_a_kernel_that_does_not_compile(tmp_path):
    (copy_with_toy(tmp_path) / "fuselt/_backends/toy/toy.cu").write_text("#error broken\n")
    code = """
        with pytest.warns(fuselt.FallbackWarning, match="could not compile fuselt_toy"):
            check_linear(Backend("auto"), *layer(40, 13, 38, float16), activation="relu")
    """
    run_in(tmp_path, code)
