"""Find which of cuBLASLt's algorithms have a faithful epilogue on this GPU and library.

Every algorithm that the heuristic offers for many random problems is asked whether ReLU keeps
NaN, and whether the bias and C join the sum before it is rounded. The lists of good algorithms in
`fuselt/_planning/defects.py` come from this table.
"""

import argparse
import collections
import itertools
import random
import time
from typing import NamedTuple

import cupy
import numpy as np

from benchmarks import device
from fuselt import lt

TYPES = {"float16": lt.DataType.R_16F, "bfloat16": lt.DataType.R_16BF, "float32": lt.DataType.R_32F}
MODES = {  # matrices, result, compute type
    "float16": ("float16", "float16", lt.ComputeType.COMPUTE_32F),
    "bfloat16": ("bfloat16", "bfloat16", lt.ComputeType.COMPUTE_32F),
    "float16-to-32": ("float16", "float32", lt.ComputeType.COMPUTE_32F),
    "bfloat16-to-32": ("bfloat16", "float32", lt.ComputeType.COMPUTE_32F),
    "float16-sums": ("float16", "float16", lt.ComputeType.COMPUTE_16F),
    "float32": ("float32", "float32", lt.ComputeType.COMPUTE_32F),
    "tf32": ("float32", "float32", lt.ComputeType.COMPUTE_32F_FAST_TF32),
}
SIZES = (1, 2, 3, 4, 7, 8, 16, 24, 30, 63, 64, 100, 128, 256, 257, 512, 1000, 1024, 2048, 4096)
DEPTHS = (1, 2, 3, 4, 8, 16, 32, 63, 64, 100, 256, 258, 784, 1001, 1024, 4096, 16384, 32768)
LARGE = 4096  # LARGE + 1 is not a value of either half type


class Question(NamedTuple):
    fault: str
    epilogue: lt.Epilogue
    beta: int = 0
    in_place: bool = False


QUESTIONS = (
    Question("NaN lost", lt.Epilogue.RELU_BIAS),
    Question("NaN lost", lt.Epilogue.RELU),
    Question("NaN lost", lt.Epilogue.RELU, 1),
    Question("NaN lost", lt.Epilogue.RELU_BIAS, 1, in_place=True),
    Question("bias late", lt.Epilogue.BIAS),
    Question("C late", lt.Epilogue.DEFAULT, 1),
    Question("C late in D", lt.Epilogue.DEFAULT, 1, in_place=True),
    Question("bias late with C", lt.Epilogue.BIAS, 1),
    Question("bias late with C in D", lt.Epilogue.BIAS, 1, in_place=True),
)


class Case:
    """A problem whose sums are all LARGE + 1, or NaN in the first and last columns of D."""

    def __init__(self, mode: str, m: int, n: int, k: int, transa: bool, transb: bool, batch: int):
        self.source, self.result, self.compute = MODES[mode]
        self.transposes = {"transa": int(transa), "transb": int(transb)}
        a, b = np.zeros((m, k), self.source), np.ones((n, k), self.source)
        a[:, -1], a[:, 0] = 1, LARGE
        self.expected = float(k > 1)
        self.a, a_layout = self.upload(a if transa else a.T, batch)
        self.b, b_layout = self.upload(b.T if transb else b, batch)
        b[0, 0] = b[-1, -1] = np.nan
        self.b_with_nan, _ = self.upload(b.T if transb else b, batch)
        self.bias = cupy.asarray(np.full(m, -LARGE, self.result))
        self.d = cupy.empty((batch, n, m), self.result)
        self.cancelling = cupy.asarray(np.full(self.d.shape, -LARGE, self.result))
        self.zeros = cupy.zeros(self.d.shape, self.result)
        d_layout = lt.MatrixLayout(
            TYPES[self.result], m, n, m, batch_count=batch, strided_batch_offset=m * n
        )
        self.layouts = (a_layout, b_layout, d_layout, d_layout)

    @staticmethod
    def upload(columns: np.ndarray, batch: int) -> tuple[cupy.ndarray, lt.MatrixLayout]:
        count, length = columns.shape
        layout = lt.MatrixLayout(
            TYPES[columns.dtype.name], length, count, length, batch_count=batch
        )
        return cupy.asarray(np.ascontiguousarray(columns)), layout

    def corners(self, handle: lt.Handle, question: Question, workspace: cupy.ndarray):
        """Yield each offered algorithm, with the first and last element of its result."""
        _, epilogue, beta, in_place = question
        half_sums = self.compute == lt.ComputeType.COMPUTE_16F
        descriptor = lt.MatmulDescriptor(
            self.compute,
            TYPES["float16" if half_sums else "float32"],
            epilogue=epilogue,
            **self.transposes,
        )
        if epilogue & lt.Epilogue.BIAS:
            descriptor.bias_pointer = self.bias
        b = self.b_with_nan if epilogue & lt.Epilogue.RELU else self.b
        preference = lt.MatmulPreference(max_workspace_bytes=workspace.nbytes)
        if not epilogue & lt.Epilogue.RELU or random.getrandbits(1):
            preference.reduction_scheme_mask = lt.ReductionScheme.COMPUTE_TYPE
        a_layout, b_layout, c_layout, d_layout = self.layouts
        flat = self.d.reshape(-1)
        for algorithm in handle.heuristics(descriptor, *self.layouts, preference, 32):
            self.d.data.memset_async(0x11, self.d.nbytes)
            c = self.zeros if epilogue & lt.Epilogue.BIAS else self.cancelling
            if in_place:
                self.d.data.copy_from_device_async(c.data, c.nbytes)
                c = self.d
            operands = (self.a, a_layout, b, b_layout, beta, c, c_layout, self.d, d_layout)
            handle.matmul(descriptor, 1, *operands, algorithm, workspace=workspace)
            yield algorithm, np.concatenate([flat[:1].get(), flat[-1:].get()]).astype(float)


def sweep(mode: str, seconds: float) -> None:
    handle, workspace = lt.Handle(), cupy.empty(32 << 20, np.uint8)
    runs, faults = collections.Counter(), collections.Counter()
    random.seed(0)
    stop = time.monotonic() + seconds
    for problems in itertools.count():  # noqa: B007 (printed below)
        if time.monotonic() > stop:
            break
        m, n, k = random.choice(SIZES), random.choice(SIZES), random.choice(DEPTHS)
        if max(m, n) * k > 1 << 22:
            continue
        transposes = random.random() < 0.7, random.random() < 0.3
        case = Case(mode, m, n, k, *transposes, random.choice((1, 1, 1, 3)))
        for question in QUESTIONS:
            fault = question.fault
            for algorithm, values in case.corners(handle, question, workspace):
                right = np.isnan(values) if fault == "NaN lost" else values == case.expected
                kind = (algorithm.id, algorithm.split_k not in (0, 1), fault)
                runs[kind] += 1
                faults[kind] += not right.all()
    print(f"{mode} on {device.card()}, cuBLASLt {lt.version()}, {problems} draws: faults/runs")
    for (identifier, split), kinds in itertools.groupby(sorted(runs), lambda kind: kind[:2]):
        counts = "  ".join(f"{kind[2]} {faults[kind]}/{runs[kind]}" for kind in kinds)
        print(f"  {identifier:3}{' split' if split else '      '}  {counts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=list(MODES), help=", ".join(MODES))
    parser.add_argument("--seconds", type=float, default=20, help="for each mode")
    arguments = parser.parse_args()
    for name in arguments.modes:
        sweep(name, arguments.seconds)
