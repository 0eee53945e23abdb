"""A launch can carry a cluster, much dynamic shared memory, and a tensor map of a dynamic size."""

from pathlib import Path

import numpy as np
import pytest

import fuselt
from fuselt._backends import BACKENDS
from fuselt._jit.arguments import TensorMap
from fuselt._plan.builder import Builder, Context
from fuselt._plan.kernels import THREADS, add_kernel
from fuselt._plan.steps import LaunchShape
from fuselt._plan.work import elementwise_work
from fuselt._problem.sizes import Dynamic
from fuselt._problem.views import View
from fuselt._runtime.device import device_for
from fuselt._runtime.program import Program
from kernels.layout import compile_with_layout
from support import Backend, assert_equal, float32, gpu
from support.planning import BLACKWELL, HOPPER, RTX_5090, Script

BOX_ROWS, BOX_COLUMNS, FIRST_COLUMN = 128, 112, 48
MOST_ROWS, COLUMNS = 2 * BOX_ROWS, FIRST_COLUMN + BOX_COLUMNS
SHARED_BYTES = 4 * BOX_ROWS * BOX_COLUMNS + 8  # a box and a barrier


def plan_copy(for_gpu):
    builder = Builder(Context(for_gpu, fuselt.get_options(), BACKENDS))
    source = View("source", float32, (Dynamic(("rows",), MOST_ROWS), COLUMNS), (4 * COLUMNS, 4))
    out = View("out", float32, (MOST_ROWS, BOX_COLUMNS), (4 * BOX_COLUMNS, 4))
    add_kernel(
        builder,
        Path(__file__).with_name("copy_boxes.cu"),
        LaunchShape((2, 1, 1), (THREADS, 1, 1), cluster=(2, 1, 1), shared_bytes=SHARED_BYTES),
        constants={"BOX_ROWS": BOX_ROWS, "BOX_COLUMNS": BOX_COLUMNS},
        arguments={
            "out": out.address,
            "source": TensorMap.of(source, (BOX_ROWS, BOX_COLUMNS)),
            "first_column": FIRST_COLUMN,
        },
        writes=[out],
        work=lambda: elementwise_work(builder.target, "copy", [source, out]),
        summary="two boxes",
    )
    return builder.build()


@pytest.mark.parametrize("target", [HOPPER, BLACKWELL, RTX_5090], ids=lambda target: target.name)
def test_the_kernel_compiles(target):
    (step,) = plan_copy(Script(target=target)).steps
    assert step.shape.shared_bytes > 48 << 10, "a kernel has that much without asking"
    code = compile_with_layout(step.kernel, step.arguments, target.capability)
    assert b"fuselt_copy_boxes" in code


@pytest.mark.gpu
def test_boxes_are_copied_with_zeros_past_the_last_row():
    gpu.require_capability(90, "a cluster that uses TMA")
    cupy, backend = gpu.cupy, Backend("auto")
    values = np.arange(1, 1 + 2 * MOST_ROWS * COLUMNS, dtype=float32).reshape(2, MOST_ROWS, COLUMNS)
    sources = backend.put_all(*values)
    record = device_for(cupy.cuda.runtime.getDevice())
    program = Program(plan_copy(record), record, ["rows"], ["source", "out"])
    program.load()

    # The map is made, made again for more rows, reused, and made again for another address.
    for index, rows in [(0, 241), (0, 250), (0, 250), (1, 250)]:
        out = backend.blank((MOST_ROWS, BOX_COLUMNS), float32)
        variables = {"rows": rows, "source": sources[index].data.ptr, "out": out.data.ptr}
        program.run_with(variables, 0, cupy.cuda.get_current_stream().ptr)
        expected = values[index, :, FIRST_COLUMN:].copy()
        expected[rows:] = 0
        assert_equal(out, expected)
