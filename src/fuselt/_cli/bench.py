"""`fuselt bench`: one layer, checked and then timed against the plain CuPy expression."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fuselt
from fuselt import lt
from fuselt._cli import layers, timing
from fuselt._cli.machine import Gpu, current_gpu
from fuselt._cli.output import Report, dotted, progress, table
from fuselt._dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from fuselt._problem.activations import parse_activation
from fuselt._tuning.store import store_for

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 32, 256
_LIVE_RESULTS = 4  # output-sized arrays to allow for, since the CuPy expression makes temporaries
# The tolerance when options allow reduced precision. It is still tight enough to catch a wrong
# result.
_LOWERED_TOLERANCE = 5e-2


def _require_memory(m: int, k: int, n: int, dtype: DType) -> None:
    """Raise if the layer cannot fit on the GPU, before its operands are allocated on the host."""
    import cupy

    needed = (m * k + n * k + _LIVE_RESULTS * m * n) * dtype.itemsize
    free = cupy.cuda.runtime.memGetInfo()[0]
    if needed > free:
        raise MemoryError(
            f"{m}x{k}x{n} in {dtype} needs about {needed / 2**30:,.1f} GiB and the GPU has "
            f"{free / 2**30:,.1f} GiB free; pass a smaller shape"
        )


def _tolerance(dtype: DType, k: int) -> float:
    options = fuselt.get_options()
    is_lowered = {
        FLOAT16: options.allow_fp16_accumulation or options.allow_fp16_reduced_precision_reduction,
        BFLOAT16: options.allow_bf16_reduced_precision_reduction,
        FLOAT32: options.fp32_precision != "ieee",
    }
    return _LOWERED_TOLERANCE if is_lowered.get(dtype) else layers.tolerance(dtype, k)


def _spread(extent: int, most: int) -> Array:
    """Return up to `most` evenly spaced indices below `extent`, including the first and last."""
    return np.linspace(0, extent - 1, min(extent, most)).round().astype(np.int64)


def _sampled_error(result: Array, operands: layers.Operands, activation: str | None) -> float:
    x, weight, bias = operands
    width = result.shape[1]
    rows, columns = _spread(len(x), _SAMPLED_ROWS), _spread(width, _SAMPLED_COLUMNS)
    is_gated = parse_activation(activation)[0].gated
    units = np.concatenate([columns, columns + width]) if is_gated else columns
    expected = layers.in_float64((x[rows], weight[units], bias[units]), activation)
    return layers.error_of(np.stack([result[int(row)].get()[columns] for row in rows]), expected)


def _cupy_call(arrays: layers.Operands, activation: str | None) -> Callable[[], Array]:
    """Return a function that runs the layer in plain CuPy, with its kernels already compiled."""
    import cupy

    erf = None
    if activation in ("gelu", "geglu"):
        from cupyx.scipy.special import erf  # type: ignore[no-redef]

    call = partial(layers.expression(cupy, erf, activation), *arrays)
    call()
    return call


def run(shape: tuple[int, int, int], dtype: str, activation: str | None, *, tune: bool) -> Report:
    """Check and time `activation(x @ weight.T + bias)` under the options in force."""
    gpu, element = current_gpu(), np.dtype(dtype)
    _require_memory(*shape, element)
    import cupy

    autotune = tune or fuselt.get_options().autotune
    with progress(2 + timing.ROUNDS) as advance, fuselt.options(autotune=autotune) as options:
        advance("tuning" if autotune else "checking")
        operands = layers.normal_operands(*shape, element)
        x, weight, bias = map(cupy.asarray, operands)
        calls = {"fuselt": partial(fuselt.linear, x, weight, bias, activation=activation)}
        error = _sampled_error(calls["fuselt"](), operands, activation)
        explanation = fuselt.explain(fuselt.linear, x, weight, bias, activation=activation)
        limit = _tolerance(element, shape[1])

        times, why_no_cupy = {}, None
        if error <= limit:
            advance("compiling CuPy's kernels")
            try:
                plain = {"cupy": _cupy_call((x, weight, bias), activation)}
            except Exception as failure:  # noqa: BLE001 (CuPy lacks some functions of bfloat16)
                plain, why_no_cupy = {}, str(failure).strip().partition("\n")[0]
            wait = cupy.cuda.get_current_stream().synchronize
            times = timing.microseconds(calls | plain, wait, advance)

    tuning_file = store_for(options.tuning_cache).path
    record = {
        "gpu": gpu._asdict(),
        "cublas": dotted(lt.version()),
        "shape": shape,
        "dtype": dtype,
        "activation": activation,
        "passed": error <= limit,
        "error": error if math.isfinite(error) else None,
        "tolerance": limit,
        "microseconds": times,
        "speedup": times["cupy"] / times["fuselt"] if "cupy" in times else None,
        "why_no_cupy": why_no_cupy,
        "backend": explanation.backend,
        "explanation": str(explanation),
        "autotune": autotune,
        "tuning_file": tuning_file and str(tuning_file),
    }
    return Report(record, "\n".join(_lines(record, gpu, error)), error <= limit)


def _lines(record: dict[str, Any], gpu: Gpu, error: float) -> Iterator[str]:
    yield f"{gpu}, cuBLAS {record['cublas']}"
    layer = f"{record['dtype']}, with a bias and {record['activation'] or 'no activation'}"
    yield f"{'x'.join(map(str, record['shape']))} {layer}\n"
    yield f"{record['explanation']}\n"
    verdict = "within" if record["passed"] else "WRONG, so not timed: it is over"
    yield f"Error against float64: {error:.1e}, {verdict} {record['tolerance']:.1e}"
    flops = 2 * math.prod(record["shape"])
    times = record["microseconds"].items()
    yield from table(
        [(n, f"{us:10,.1f} us", f"{flops / us / 1e6:8.2f} TFLOP/s") for n, us in times]
    )
    if record["speedup"]:
        yield f"fuselt is {record['speedup']:.2f}x as fast, the host's time included"
    elif record["why_no_cupy"] is not None:
        yield f"CuPy cannot run this expression: {record['why_no_cupy']}"
    if record["autotune"]:
        where = record["tuning_file"] or "this process only, since tuning_cache is None"
        yield f"Tuned choices are kept in {where}"
