"""The same layer as other libraries spell it. Each is imported only when it is asked for."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import cupy

from benchmarks import data, device, timing
from benchmarks.problems import GATED, Shape

Layer = Callable[[Any, Any, Any], Any]

CUPY_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda z: z,
    "relu": lambda z: cupy.maximum(z, 0),
    "gelu_tanh": lambda z: (
        0.5 * z * (1.0 + cupy.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z)))
    ),
    "silu": lambda z: z / (1.0 + cupy.exp(-z)),
    "sigmoid": lambda z: 1.0 / (1.0 + cupy.exp(-z)),
    "tanh": cupy.tanh,
}
NVMATH_EPILOGUES = {None: "BIAS", "relu": "RELU_BIAS", "gelu_tanh": "GELU_BIAS"}
# Its default is 10, but it copies an L2 cache's worth from the host after every single trial.
NVMATH_TUNING_ITERATIONS = 3
QUACK_ACTIVATIONS = {
    None: None,
    "relu": "relu",
    "gelu": "gelu_erf",
    "gelu_tanh": "gelu_tanh_approx",
    "silu": "silu",
    "tanh": "tanh",
    "swiglu": "swiglu",
    "geglu_tanh": "geglu",
}
# Its own tuner compiles dozens of kernels for each activation, so it gets the best of these.
QUACK_TILES = {
    f"quack {'pingpong' if pingpong else 'cooperative'} {m}x{n}, cluster of {cluster}": {
        "tile_m": m,
        "tile_n": n,
        "pingpong": pingpong,
        "cluster_m": cluster,
    }
    for m, n, pingpong, cluster in (
        (128, 192, True, 2),
        (128, 256, False, 2),
        (128, 192, False, 2),
        (128, 128, True, 1),
        (64, 192, True, 1),
        (64, 128, True, 1),
    )
}


def cupy_call(x: Any, weights: Sequence[Any], bias: Any, activation: str | None) -> timing.Call:
    """Return the plain expression. CuPy's cuBLAS wrappers refuse graph capture: time it eagerly."""
    function = CUPY_ACTIVATIONS[activation]
    return timing.rotate(lambda weight: function(x @ weight.T + bias), weights)


def torch_activation(name: str | None) -> Callable[[Any], Any]:
    functional = device.load_torch().nn.functional

    def gated(gate: Callable[[Any], Any], z: Any) -> Any:
        first, second = z.chunk(2, dim=-1)
        return gate(first) * second

    if name in GATED:
        return partial(gated, torch_activation(GATED[name]))
    special = {None: lambda z: z, "gelu_tanh": partial(functional.gelu, approximate="tanh")}
    return special.get(name) or getattr(functional, name)


def torch_in_place(name: str | None) -> Callable[[Any], Any]:
    """Return an activation with no gate, which overwrites its argument and so spares the cache."""
    aten = device.load_torch().ops.aten
    special = {None: lambda z: z, "gelu_tanh": partial(aten.gelu_, approximate="tanh")}
    return special.get(name) or getattr(aten, f"{name}_")


def torch_spellings(activation: str | None) -> dict[str, Layer]:
    """PyTorch's eager spellings. Which is fastest depends on the shape."""
    torch = device.load_torch()
    linear, function = torch.nn.functional.linear, torch_activation(activation)
    in_place = torch_in_place(GATED.get(activation, activation))

    def two_products(x: Any, w: Any, b: Any) -> Any:
        gate, up = map(partial(linear, x), w.chunk(2), b.chunk(2))
        return in_place(gate).mul_(up)

    spellings: dict[str, Layer] = {
        "torch linear": lambda x, w, b: function(linear(x, w, b)),
        "torch mm": lambda x, w, b: function(torch.mm(x, w.t()) + b),
    }
    if activation in GATED:
        spellings["torch two products"] = two_products
    elif activation:
        spellings["torch in place"] = lambda x, w, b: in_place(linear(x, w, b))
    if activation in ("relu", "gelu_tanh"):
        use_gelu = activation == "gelu_tanh"
        spellings["torch fused"] = lambda x, w, b: torch._addmm_activation(
            b, x, w.t(), use_gelu=use_gelu
        )
    return spellings


def torch_compiled(activation: str | None) -> Layer:
    """Compiled at the first call, which takes many seconds."""
    torch = device.load_torch()
    function, linear = torch_activation(activation), torch.nn.functional.linear
    torch.compiler.reset()  # after a few shapes on one function it would silently run eagerly
    return torch.compile(
        lambda x, w, b: function(linear(x, w, b)),
        mode="max-autotune-no-cudagraphs",  # the graph is ours, as for every contender
        dynamic=False,
        fullgraph=True,
    )


def torch_call(layer: Layer, x: Any, weights: Sequence[Any], bias: Any) -> timing.Call:
    x, bias = data.to_torch(x), data.to_torch(bias)
    return timing.rotate(lambda w: layer(x, w, bias), [data.to_torch(w) for w in weights])


def nvmath_call(
    x: Any, weights: Sequence[Any], bias: Any, activation: str | None, stack: contextlib.ExitStack
) -> timing.Call:
    """Return a planned and autotuned Matmul, which lasts as long as the stack."""
    from nvmath.linalg import advanced

    # Its bias runs down the columns, so it computes the transposed layer.
    matmul = stack.enter_context(advanced.Matmul(weights[0], x.T))
    epilogue = advanced.MatmulEpilog[NVMATH_EPILOGUES[activation]]
    matmul.plan(epilog=epilogue, epilog_inputs={"bias": bias})
    matmul.autotune(iterations=NVMATH_TUNING_ITERATIONS)
    # Freeing waits for its latest event, which must not be one recorded in a capture.
    stack.callback(matmul.execute)

    def execute(weight: Any) -> Any:
        if len(weights) > 1:
            matmul.reset_operands_unchecked(a=weight)
        return matmul.execute().T

    return timing.rotate(execute, weights)


def suits_quack(shape: Shape) -> bool:
    """Say whether this is what its Hopper kernel is for: many half-precision rows, all aligned."""
    is_aligned = shape.k % 8 == 0 and shape.width % 8 == 0
    has_activation = shape.activation in QUACK_ACTIVATIONS
    return shape.is_half and shape.m > timing.FEW_ROWS and is_aligned and has_activation


def quack_call(
    x: Any, weights: Sequence[Any], bias: Any, activation: str | None, tile: Mapping[str, Any]
) -> timing.Call:
    """Return one launch of quack's kernel, on PyTorch's stream. The first may compile it."""
    from quack.gemm_config import GemmConfig
    from quack.gemm_interface import gemm_act, gemm_tuned

    (weight,) = weights
    x, weight, bias = (data.to_torch(array) for array in (x, weight, bias))
    if activation in GATED:
        # It wants each gate's row next to its partner's.
        weight, bias = (
            t.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1) for t in (weight, bias)
        )
    config = GemmConfig(**tile, is_dynamic_persistent=False)
    weight, bias, name = weight.t(), bias[None], QUACK_ACTIVATIONS[activation]

    def plain() -> Any:
        out = x.new_empty((x.shape[0], weight.shape[1]))
        gemm_tuned.fn(x, weight, out, bias=bias, config=config)  # fn leaves out the tuner
        return out

    def activated() -> Any:
        return gemm_act(x, weight, bias=bias, activation=name, store_preact=False, config=config)[1]

    return activated if activation else plain
