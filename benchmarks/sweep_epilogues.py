"""Check fuselt's trials against the real thing, starting with no verdicts.

For random problems, each algorithm that the heuristic offers gets a verdict from a trial, as it
would in a plan. It then runs at the problem's full size on other data, to see whether it keeps NaN
and adds the bias and C before rounding. The sweep fails if a trusted one is unfaithful.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from random import Random

import cupy
import numpy as np

from benchmarks.device import card
from fuselt import lt
from fuselt._backends.cublas.gemm import Gemm, Layout
from fuselt._backends.cublas.runtime.descriptors import descriptors_for
from fuselt._backends.cublas.runtime.library import Library
from fuselt._backends.cublas.trials import experiments_for, trial_gemm
from fuselt._dtypes import BFLOAT16, E4M3, FLOAT16, FLOAT32
from fuselt._runtime.device import device_for

Compute, Epilogue = lt.ComputeType, lt.Epilogue
MODES = [  # matrices, result, compute type
    *[(half, half, Compute.COMPUTE_32F) for half in (FLOAT16, BFLOAT16)] * 3,
    *[(half, FLOAT32, Compute.COMPUTE_32F) for half in (FLOAT16, BFLOAT16)],
    *[(E4M3, half, Compute.COMPUTE_32F) for half in (FLOAT16, BFLOAT16)],
    (FLOAT16, FLOAT16, Compute.COMPUTE_16F),
    (FLOAT32, FLOAT32, Compute.COMPUTE_32F),
    (FLOAT32, FLOAT32, Compute.COMPUTE_32F_FAST_TF32),
]
EPILOGUES = ("DEFAULT", "BIAS", "BIAS", "RELU", "RELU_BIAS", "RELU_BIAS", "GELU", "GELU_BIAS")
SIZES = (1, 2, 3, 4, 7, 8, 16, 24, 30, 63, 64, 100, 128, 256, 257, 512, 1000, 1024, 2048, 4096)
DEPTHS = (1, 2, 3, 4, 8, 16, 32, 63, 64, 100, 256, 258, 784, 1001, 1024, 4096, 16384, 32768)
LARGE = 2048  # LARGE + 1 is not a value of either half type
WORKSPACE = 32 << 20
ALGORITHMS = 4  # of each problem


def make_problem(
    mode, size, epilogue, *, transposes=(True, False), addend=None, batches=1, shift=0
):
    (source, result, compute), (m, n, k) = mode, size

    def layout(dtype, rows, columns):
        alignment = math.gcd(16, rows * dtype.itemsize, shift * dtype.itemsize)
        return Layout(dtype, rows, columns, rows, rows * columns * (batches > 1), alignment)

    d = layout(result, m, n)
    return Gemm(
        *transposes,
        layout(source, *((k, m) if transposes[0] else (m, k))),
        layout(source, *((n, k) if transposes[1] else (k, n))),
        d,
        d,
        batches=batches,
        compute_type=compute,
        scale_type=FLOAT16 if compute == Compute.COMPUTE_16F else FLOAT32,
        epilogue=epilogue,
        addend=addend,
        c_is_d=False,
        scaling=None,
        fast_accumulation=False,
        sm_count_target=0,
        reduction_mask=lt.ReductionScheme.COMPUTE_TYPE,
        workspace_limit=WORKSPACE,
    )


def draw_problem(random):
    mode, epilogue = random.choice(MODES), Epilogue[random.choice(EPILOGUES)]
    m, n, k = random.choice(SIZES), random.choice(SIZES), random.choice(DEPTHS)
    if max(m, n) * k > 1 << 22:
        return draw_problem(random)
    addend = random.choice([None, None, "c", None if epilogue & ~Epilogue.BIAS else "residual"])
    if mode[0] == E4M3:
        gemm = make_problem(mode, (m + -m % 16, n, k + -k % 16), epilogue, addend=addend)
    else:
        gemm = make_problem(
            mode, (m, n, k), epilogue, addend=addend,
            transposes=(random.random() < 0.7, random.random() < 0.3),
            batches=random.choice((1, 1, 1, 3)), shift=random.choice((0,) * 6 + (1, 2, 4)),
        )  # fmt: skip
    return gemm._replace(
        c_is_d=addend is not None and random.random() < 0.3,
        reduction_mask=lt.ReductionScheme.MASK if random.random() < 0.15 else gemm.reduction_mask,
    )


def bits(value, dtype):
    return np.array(value, np.float32).astype(dtype).view(f"u{dtype.itemsize}").item()


def filled(layout, batches, value):
    """Return a (batch, column, row) array of raw bits, no more aligned than `layout` says."""
    skipped, count = layout.alignment // layout.dtype.itemsize, layout.rows * layout.columns
    raw = cupy.full(
        skipped + batches * count, bits(value, layout.dtype), f"u{layout.dtype.itemsize}"
    )
    return raw[skipped:].reshape(batches, layout.columns, layout.rows)


def is_right(gemm, algorithm, workspace, *, has_nan=False, bias=0, c=0):
    """Run `gemm` with sums of LARGE + 1, or NaN, and say whether every element is right."""
    a, b = filled(gemm.a, gemm.batches, 0), filled(gemm.b, gemm.batches, 64)
    terms = a if gemm.transa else a.transpose(0, 2, 1)
    terms[..., -1] = bits(1 / 64, gemm.a.dtype)
    terms[..., 0] = bits(LARGE / 64, gemm.a.dtype)
    if has_nan:
        terms[..., gemm.k // 2] = bits(np.nan, gemm.a.dtype)
    d = filled(gemm.d, gemm.batches, c)
    added = d if gemm.c_is_d else filled(gemm.c, gemm.batches, c)
    biases = filled(gemm.d._replace(columns=1, alignment=16), 1, bias)
    operation, *layouts = descriptors_for(gemm)
    if gemm.epilogue & Epilogue.BIAS:
        operation.bias_pointer = biases
    device_for(0).state(Library).handle.matmul(
        operation, 1, a, layouts[0], b, layouts[1], int(gemm.addend is not None), added, layouts[2],
        d, layouts[3], algorithm, workspace=workspace,
    )  # fmt: skip
    extremes = np.array([d.min().item(), d.max().item()], d.dtype).view(gemm.d.dtype).astype(float)
    # An early rounding loses the 1 entirely, and GELU makes it 0.84.
    return (np.isnan(extremes) if has_nan else abs(extremes - (gemm.k > 1)) < 0.2).all()


def is_faithful(gemm, algorithm, workspace):
    questions = [{"has_nan": True}]
    may_round = algorithm.reduction_scheme & ~lt.ReductionScheme.COMPUTE_TYPE
    if gemm.scale_type == FLOAT32 and not may_round:
        questions += [{"bias": -LARGE}] * bool(gemm.epilogue & Epilogue.BIAS)
        questions += [{"c": -LARGE}] * (gemm.addend == "c")
    return all(is_right(gemm, algorithm, workspace, **question) for question in questions)


def sweep(problems, seed):
    """Count (algorithm, verdict, is faithful) over that many problems that need a trial."""
    random, library, counts = Random(seed), device_for(0).state(Library), Counter()
    workspace = cupy.empty(WORKSPACE, np.uint8)
    while problems:
        gemm = draw_problem(random)
        offered = library.heuristics(gemm, 16)
        offered = [*offered[:1], *random.sample(offered[1:], min(ALGORITHMS - 1, len(offered[1:])))]
        offered = [algorithm for algorithm in offered if experiments_for(gemm, algorithm)]
        problems -= bool(offered)
        for algorithm in offered:
            defects = library.verdict(trial_gemm(gemm), algorithm)
            verdict = "untried" if defects is None else "refused" if defects else "trusted"
            outcome = (algorithm.id, verdict, bool(is_faithful(gemm, algorithm, workspace)))
            counts[outcome] += 1
            if outcome[1:] == ("trusted", False):
                print(f"TRUSTED BUT UNFAITHFUL: {algorithm!r} on {gemm!r}", flush=True)
    return counts


def verdict_milliseconds():
    """Time the verdict on each algorithm offered for a ReLU layer of 4096 cubed."""
    library, times = device_for(0).state(Library), []
    for dtype in (FLOAT16, BFLOAT16, FLOAT32):
        gemm = make_problem((dtype, dtype, Compute.COMPUTE_32F), (4096,) * 3, Epilogue.RELU_BIAS)
        for algorithm in library.heuristics(gemm, ALGORITHMS):
            start = time.perf_counter()
            library.verdict(trial_gemm(gemm), algorithm)
            times.append(1e3 * (time.perf_counter() - start))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=5000)
    parser.add_argument("--processes", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        times = verdict_milliseconds()
        shares = [-(-arguments.problems // arguments.processes)] * arguments.processes
        with ProcessPoolExecutor(len(shares), multiprocessing.get_context("spawn")) as pool:
            counts = sum(pool.map(sweep, shares, range(len(shares))), Counter())
    print(f"{card()}, cuBLASLt {lt.version()}: {sum(shares)} problems, {counts.total()} runs")
    print(f"A verdict at 4096 cubed: {times[0]:.1f} ms for the first,", end=" ")
    print(f"median {statistics.median(times):.1f}, most {max(times):.1f}")
    print("algorithm: unfaithful at full size / all, by verdict")
    for identifier in [*sorted({outcome[0] for outcome in counts}), "all"]:
        own = Counter()
        for (algorithm, *outcome), count in counts.items():
            own[*outcome] += count * (identifier in (algorithm, "all"))
        cells = (
            f"{verdict} {own[verdict, False]}/{own[verdict, False] + own[verdict, True]}"
            for verdict in ("trusted", "refused", "untried")
        )
        print(f"{identifier:>4}: {'  '.join(cells)}")
    return any(outcome[1:] == ("trusted", False) for outcome in counts)


if __name__ == "__main__":
    sys.exit(main())
