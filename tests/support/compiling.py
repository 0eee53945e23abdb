"""A kernel to compile, and what ptxas says of one."""

import re
import uuid

import pytest

from fuselt._jit import compiler
from fuselt._jit.kernel import Kernel
from support.data import float16
from support.planning import HOPPER, array, plan_linear


def copy_kernel(dtype=float16):
    """Return a kernel that is quick to compile."""
    stepped = array(64, 64, dtype=dtype, strides=(128, 2))
    return plan_linear(64, 64, 64, dtype, arrays={"x": stepped}).steps[0].kernel


def log_of(kernel, edit=lambda source: source, target=HOPPER):
    """Compile for a GPU, and return the log."""
    logs, output = [], compiler._output

    class Edited(Kernel):
        def source(self):
            # Beside a driver NVRTC has a cache, and says nothing of what it finds there.
            return f"{edit(kernel.source())}\n__device__ int unique_{uuid.uuid4().hex};"

    def with_log(program, getter):
        logs.append(output(program, "nvrtcGetProgramLog").decode())
        return output(program, getter)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "--ptxas-options=-v"))
        patch.setattr(compiler, "_output", with_log)
        compiler.compile_kernel(Edited(**vars(kernel)), target.capability)
    assert "bytes stack frame" in logs[0]
    return logs[0]


def complaints(log):
    """Return what a log says of spills and of wgmma. ptxas only informs of the latter."""
    return re.findall(r"\b[1-9]\d* bytes (?:spill|stack)|C75\d\d.*", log)
