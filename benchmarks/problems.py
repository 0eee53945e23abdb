"""The layers that the benchmarks run."""

import re
from typing import NamedTuple

DTYPES = ("float16", "bfloat16", "float32", "float64")
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}  # with their gates
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "mish", "leaky_relu", *GATED)


class Shape(NamedTuple):
    """An (m, k) input against an (n, k) weight, always with a bias."""

    name: str
    group: str
    m: int
    k: int
    n: int
    dtype: str
    activation: str | None = None

    @property
    def size(self) -> str:
        return f"{self.m}x{self.k}x{self.n}"

    @property
    def width(self) -> int:
        """The result's columns: a gate takes half of the product's."""
        return self.n // 2 if self.activation in GATED else self.n

    @property
    def is_half(self) -> bool:
        return self.dtype in ("float16", "bfloat16")


def parse_shape(text: str) -> Shape:
    """Read ``MxKxN[:dtype[:activation]]``; raise ValueError for anything else."""
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)(?::(\w+))?(?::(\w*))?", text)
    if match is None:
        raise ValueError(f"{text!r} is not MxKxN:dtype:activation, such as 64x256x256:float16:relu")
    m, k, n = (int(extent) for extent in match.groups()[:3])
    dtype = match[4] or "float16"
    activation = None if match[5] in (None, "", "none") else match[5]
    if dtype not in DTYPES:
        raise ValueError(f"the dtype {dtype!r} is not one of {', '.join(DTYPES)}")
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"the activation {activation!r} is not one of {', '.join(ACTIVATIONS)}")
    return Shape(text, "custom", m, k, n, dtype, activation)


# The "activated" group has the activations that cuBLASLt cannot fuse.
SHAPES = (
    Shape("bert-gelu", "activated", 4096, 768, 3072, "float16", "gelu"),
    Shape("bert-silu", "activated", 4096, 768, 3072, "float16", "silu"),
    Shape("bert-swiglu", "activated", 4096, 768, 3072, "float16", "swiglu"),
    Shape("vit-gelu", "activated", 6304, 1024, 4096, "bfloat16", "gelu"),
    Shape("square-silu", "activated", 4096, 4096, 4096, "bfloat16", "silu"),
    Shape("llama-up", "activated", 4096, 4096, 28672, "bfloat16", "swiglu"),
    Shape("minilm-gelu", "activated", 2048, 384, 1536, "float16", "gelu"),
    Shape("short-gelu", "activated", 512, 768, 3072, "float16", "gelu"),
    Shape("nerf-silu", "activated", 262144, 256, 256, "float16", "silu"),
    Shape("bert-up", "regular", 4096, 768, 3072, "float16", "gelu_tanh"),
    Shape("bert-down", "regular", 4096, 3072, 768, "float16"),
    Shape("bert-qkv", "regular", 512, 768, 2304, "float16"),
    Shape("vit-up", "regular", 6304, 1024, 4096, "bfloat16", "gelu_tanh"),
    Shape("gpt3-up", "regular", 8192, 4096, 16384, "bfloat16", "gelu_tanh"),
    Shape("square", "regular", 4096, 4096, 4096, "float16", "relu"),
    Shape("minilm-up", "regular", 2048, 384, 1536, "float16", "gelu_tanh"),
    Shape("dlrm", "regular", 2048, 1024, 512, "float16", "relu"),
    Shape("dec1", "few-rows", 1, 4096, 4096, "float16"),
    Shape("dec1-up", "few-rows", 1, 768, 3072, "float16", "gelu_tanh"),
    Shape("dec1-big", "few-rows", 1, 4096, 14336, "bfloat16"),
    Shape("dec4", "few-rows", 4, 4096, 4096, "float16"),
    Shape("dec16", "regular", 16, 4096, 11008, "bfloat16", "gelu_tanh"),
    Shape("dec64-down", "regular", 64, 14336, 4096, "bfloat16"),
    Shape("dec128", "regular", 128, 4096, 4096, "float16", "relu"),
    Shape("lmhead", "odd", 2048, 768, 50257, "float16"),
    Shape("odd", "odd", 4095, 4097, 4093, "float16", "relu"),
    Shape("oddK", "odd", 4096, 1001, 2048, "float16", "gelu_tanh"),
    Shape("dlrm479", "odd", 16384, 479, 1024, "float16", "relu"),
    Shape("nerf", "regular", 262144, 64, 64, "float16", "relu"),
    Shape("nerf-in", "odd", 262144, 63, 256, "float16", "relu"),
    Shape("nerf-out", "odd", 262144, 256, 3, "float16"),
    Shape("deepK", "regular", 128, 65536, 128, "float16"),
    Shape("f32-bert", "regular", 4096, 768, 3072, "float32", "gelu_tanh"),
    Shape("f32-sq", "regular", 4096, 4096, 4096, "float32", "relu"),
    Shape("f32-mlp", "regular", 256, 784, 1024, "float32", "relu"),
    Shape("f32-thinc", "regular", 8192, 288, 96, "float32", "relu"),
    Shape("f32-dec", "few-rows", 1, 4096, 4096, "float32"),
    Shape("f32-pinn", "regular", 100000, 3, 128, "float32", "relu"),
    Shape("f64", "float64", 2048, 1024, 1024, "float64", "relu"),
)

# Other layers of the same kinds, to show whether rules found on the list above are general.
HELD_OUT = (
    Shape("whisper-gelu", "activated", 1500, 1280, 5120, "float16", "gelu"),
    Shape("swin-gelu", "activated", 25088, 192, 768, "float16", "gelu"),
    Shape("conformer-up", "activated", 6000, 512, 2048, "bfloat16", "silu"),
    Shape("qwen-up", "activated", 2048, 3584, 37888, "bfloat16", "swiglu"),
    Shape("smollm-up", "activated", 1024, 576, 3072, "float16", "swiglu"),
    Shape("gemma-up", "activated", 3072, 2304, 18432, "bfloat16", "geglu_tanh"),
    Shape("large-up", "regular", 3072, 1024, 4096, "float16", "gelu_tanh"),
    Shape("large-down", "regular", 3072, 4096, 1024, "bfloat16"),
    Shape("vit-qkv", "regular", 1576, 768, 2304, "float16"),
    Shape("whisper-up", "regular", 1500, 1280, 5120, "float16", "gelu_tanh"),
    Shape("tower", "regular", 4096, 512, 256, "float16", "relu"),
    Shape("dec32", "regular", 32, 5120, 13824, "bfloat16"),
    Shape("field", "regular", 131072, 128, 128, "float16", "relu"),
    Shape("deep96", "regular", 96, 40960, 192, "bfloat16"),
    Shape("f32-wide", "regular", 2048, 1024, 2048, "float32", "relu"),
    Shape("f32-coords", "regular", 200000, 2, 64, "float32", "relu"),
    Shape("dec1-2k", "few-rows", 1, 2048, 2048, "bfloat16"),
    Shape("dec1-down", "few-rows", 1, 11008, 4096, "float16"),
    Shape("dec2-up", "few-rows", 2, 1024, 4096, "float16", "gelu_tanh"),
    Shape("dec3", "few-rows", 3, 5120, 5120, "bfloat16"),
    Shape("f32-dec2", "few-rows", 2, 2048, 8192, "float32", "relu"),
    Shape("bert-head", "odd", 1024, 768, 30522, "float16"),
    Shape("odd-all", "odd", 3001, 2047, 3003, "bfloat16", "relu"),
    Shape("patches", "odd", 8192, 588, 1024, "bfloat16", "gelu_tanh"),
    Shape("tabular", "odd", 32768, 415, 512, "float16", "relu"),
    Shape("field-in", "odd", 131072, 39, 128, "float16", "relu"),
    Shape("field-out", "odd", 131072, 128, 5, "float16"),
    Shape("f64-mlp", "float64", 4096, 512, 768, "float64", "relu"),
)
