"""What a Llama model does between its linear layers, in NumPy and as CUDA kernels.

The GPU's forms allocate nothing and read the position on the device, so a graph can replay them.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from _common import xp

THREADS = 512


class Sizes(NamedTuple):
    vocabulary: int
    width: int
    heads: int
    key_heads: int
    head_width: int
    capacity: int  # in tokens


class OnHost:
    def __init__(self, sizes: Sizes, epsilon: float) -> None:
        self.sizes, self.epsilon = sizes, epsilon

    def look_up(self, table: Any, tokens: Any, position: Any, out: Any) -> None:
        out[...] = table[tokens[position.item() :][: len(out)]]

    def normalise(self, x: Any, gain: Any, out: Any) -> None:
        x = x.astype(np.float32)
        out[...] = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.epsilon) * gain

    def attend(self, qkv: Any, turns: Any, position: Any, keys: Any, values: Any, out: Any) -> None:
        """Apply RoPE, add the rows' keys and values to the cache, and attend to the cache."""
        rows, sizes = len(qkv), self.sizes
        start, end = position.item(), position.item() + rows
        heads = qkv.astype(np.float32).reshape(rows, -1, sizes.head_width).swapaxes(0, 1)
        query, key, value = np.split(heads, [sizes.heads, sizes.heads + sizes.key_heads])
        cos, sin = np.split(turns[start:end], 2, axis=-1)

        def rotated(head: np.ndarray) -> np.ndarray:
            a, b = np.split(head, 2, axis=-1)
            return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        keys[:, :, start:end], values[:, start:end] = rotated(key).swapaxes(1, 2), value
        query = rotated(query).reshape(sizes.key_heads, -1, rows, sizes.head_width)
        scores = query @ keys[:, None, :, :end] * sizes.head_width**-0.5
        scores = np.where(np.tri(rows, end, start, bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = shares / shares.sum(axis=-1, keepdims=True) @ values[:, None, :end]
        out[...] = np.moveaxis(mixed, 2, 0).reshape(rows, -1)

    def append_likeliest(self, logits: Any, tokens: Any, position: Any) -> None:
        position += 1
        tokens[position] = logits.argmax()


class OnGpu:
    """The same methods, of one launch each. Arrays must be contiguous."""

    def __init__(self, sizes: Sizes, epsilon: float, dtype: np.dtype) -> None:
        macros = {**sizes._asdict(), "epsilon": epsilon, "number": dtype.name, "threads": THREADS}
        source = "".join(f"#define {name.upper()} {value}\n" for name, value in macros.items())
        module = xp.RawModule(code=source + Path(__file__).with_suffix(".cu").read_text())
        names = ("look_up", "normalise", "attend", "append_likeliest")
        self.sizes, self.kernels = sizes, {name: module.get_function(name) for name in names}

    def launch(self, name: str, blocks: int, *arguments: Any) -> None:
        self.kernels[name]((blocks,), (THREADS,), arguments)

    def look_up(self, table: Any, tokens: Any, position: Any, out: Any) -> None:
        self.launch("look_up", len(out), table, tokens, position, out)

    def normalise(self, x: Any, gain: Any, out: Any) -> None:
        self.launch("normalise", len(out), x, gain, out)

    def attend(self, qkv: Any, turns: Any, position: Any, keys: Any, values: Any, out: Any) -> None:
        rows = np.int32(len(out))
        self.launch("attend", self.sizes.heads, qkv, turns, position, keys, values, out, rows)

    def append_likeliest(self, logits: Any, tokens: Any, position: Any) -> None:
        self.launch("append_likeliest", 1, logits, tokens, position)
