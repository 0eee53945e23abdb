"""Every precision mode side by side: one layer's time and error, and a real model's embeddings."""

import argparse
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import _common as common
import _hub as hub
import _minilm as minilm
import numpy as np
from _common import ON_GPU, xp
from matplotlib.figure import Figure
from ml_dtypes import bfloat16

import fuselt


class Mode(NamedTuple):
    dtype: Any
    most_error: float
    options: Mapping[str, Any] = {}
    format: str | None = None
    per: str = "row"

    def layer(self, weight: Any, bias: Any, activation: str | None = None) -> fuselt.Linear:
        weight = weight.astype(self.dtype, copy=False)
        if self.format:  # the input is then quantised on the fly, in the same way
            weight = fuselt.quantize(weight, self.format, per=self.per)
        return fuselt.Linear(weight, bias.astype(self.dtype, copy=False), activation=activation)

    def float32_layer(self, *arguments: Any, **keywords: Any) -> Any:
        """Convert at the layer's edges, so that the rest of a model stays in float32."""
        layer = self.layer(*arguments, **keywords)

        def call(x: Any, residual: Any = None) -> Any:
            y = layer(x.astype(self.dtype, copy=False)).astype(np.float32, copy=False)
            return y if residual is None else y + residual

        return call


FP8 = "float8_e4m3fn"
MODES = {
    "float32": Mode(np.float32, 1e-5),
    "bf16x3": Mode(np.float32, 2e-5, {"fp32_precision": "bf16x3"}),
    "tf32": Mode(np.float32, 1e-3, {"fp32_precision": "tf32"}),
    "float16": Mode(np.float16, 1e-3),
    "float16 accumulation": Mode(np.float16, 2e-2, {"allow_fp16_accumulation": True}),
    "bfloat16": Mode(bfloat16, 1e-2),
    "int8 per row": Mode(bfloat16, 3e-2, format="int8"),
    "fp8 per row": Mode(bfloat16, 6e-2, format=FP8),
    "fp8 per tensor": Mode(bfloat16, 6e-2, format=FP8, per="tensor"),
    "fp8 fast accumulation": Mode(bfloat16, 6e-2, {"fp8_fast_accumulation": True}, FP8, "tensor"),
}


def chart(results: dict[str, tuple[float, float, float]], title: str) -> Figure:
    times, errors, similarities = np.array(list(results.values())).T
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = (
        ("speed relative to float32", times[0] / times, "%.1fx", False),
        ("relative error of the layer", errors, "%.1e", True),
        ("encoder: 1 - similarity to float32", 1 - similarities, "%.0e", True),
    )
    for axes, (label, values, form, log) in zip(
        figure.subplots(1, 3, sharey=True), panels, strict=True
    ):
        # The float32 encoder is its own reference, and a log axis has no place for its zero.
        bars = axes.barh(list(results), np.where(values > 1e-15, values, np.nan), log=log)
        axes.bar_label(bars, fmt=form, padding=2, fontsize=8)
        axes.set(xlabel=label, xmargin=0.3, ylim=(len(results) - 0.5, -0.5))
    figure.suptitle(title)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    hub.add_model_argument(parser, minilm.MODEL)
    common.add_out_argument(parser)
    arguments = parser.parse_args()
    model = hub.load(arguments.model)
    common.say_where()

    m, k, n = (4096, 4096, 4096) if ON_GPU else (128, 256, 256)
    x, weight, bias = common.random_layer(m, k, n, np.float32)
    expected = common.exact_linear(x[:64], weight, bias)
    x, weight, bias = xp.asarray(x), xp.asarray(weight), xp.asarray(bias)
    # A large batch, because bf16x3 is only a permission: small products stay in IEEE float32.
    ids, mask = minilm.tokenize(model, [minilm.QUERY, *minilm.SENTENCES] * (32 if ON_GPU else 1))
    inputs = minilm.look_up(model, ids, mask)
    with fuselt.options(fp32_precision="ieee"):
        reference = minilm.pool(minilm.Encoder(model)(*inputs), mask)

    title = f"A {m}x{k}x{n} layer and the sentence encoder, on {'the GPU' if ON_GPU else 'NumPy'}"
    print(f"\n{title}\n{'mode':22} {'us':>8} {'error':>8}  least similarity to float32")
    results = {}
    for name, mode in MODES.items():
        if mode.options and not ON_GPU:
            print(f"{name:22} needs a GPU")
            continue
        try:
            with fuselt.options(**{"fp32_precision": "ieee", **mode.options}):
                layer = partial(mode.layer(weight, bias), x.astype(mode.dtype, copy=False))
                error = common.relative_error(layer()[:64], expected)
                time = common.microseconds(layer, repeats=10)
                embeddings = minilm.pool(minilm.Encoder(model, mode.float32_layer)(*inputs), mask)
        except fuselt.UnsupportedError as reason:
            print(f"{name:22} {reason}")
            continue
        similarity = (embeddings * reference).sum(axis=1).min()
        print(f"{name:22} {time:8.1f} {error:8.1e}  {similarity:.8f}")
        assert error < mode.most_error
        assert similarity > 0.95
        results[name] = (time, error, similarity)
    common.save_chart(chart(results, title), arguments.out / "precision_modes.png")


if __name__ == "__main__":
    main()
