"""A BERT sentence encoder whose linear layers are fuselt's, or any others that it is given."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from _common import to_host, xp
from _hub import Model

import fuselt

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How can I make matrix multiplication faster on a graphics card?"
SENTENCES = (
    "The bread needs another hour to rise before it goes in the oven.",
    "Tensor cores let a GPU multiply large matrices very quickly.",
    "She moved her queen and won the game in three more turns.",
    "A compiler turns source code into machine instructions.",
    "Heavy rain is expected along the coast on Tuesday.",
    "The determinant of a square matrix is zero when it has no inverse.",
    "Our train was late, so we missed the first act of the play.",
)


def tokenize(model: Model, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return token ids, padded to the longest text, and a mask of the real ones."""
    encodings = [model.tokenizer.encode(text) for text in texts]
    lengths = np.array([sum(encoding.attention_mask) for encoding in encodings])
    ids = np.zeros((len(texts), lengths.max()), np.int64)
    for row, encoding, length in zip(ids, encodings, lengths, strict=True):
        row[:length] = encoding.ids[:length]
    return ids, np.arange(ids.shape[1]) < lengths[:, None]


def look_up(model: Model, ids: np.ndarray, mask: np.ndarray) -> tuple[Any, Any]:
    """Return the encoder's inputs: each token's vector, and what hides padding from attention."""
    words, positions, types = (
        model.weights[f"embeddings.{kind}_embeddings.weight"]
        for kind in ("word", "position", "token_type")
    )
    padding = np.where(mask, 0, -np.inf).astype(np.float32)[:, None, None, :]
    return xp.asarray(words[ids] + positions[: ids.shape[1]] + types[0]), xp.asarray(padding)


def pool(hidden: Any, mask: np.ndarray) -> np.ndarray:
    """Return one unit vector for each text: the mean over its tokens."""
    sums = (to_host(hidden).astype(np.float64) * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


class Encoder:
    """Float32 hidden states. `make_layer` is called, and what it returns, like fuselt.Linear."""

    def __init__(self, model: Model, make_layer: Callable[..., Any] = fuselt.Linear):
        self.heads = model.config["num_attention_heads"]
        self.epsilon = model.config["layer_norm_eps"]

        def pair(*names: str) -> list[Any]:
            return [
                xp.asarray(np.concatenate([model.weights[f"{name}.{kind}"] for name in names]))
                for kind in ("weight", "bias")
            ]

        self.first_norm = pair("embeddings.LayerNorm")
        self.blocks = []
        for index in range(model.config["num_hidden_layers"]):
            at = f"encoder.layer.{index}"
            projections = (f"{at}.attention.self.{part}" for part in ("query", "key", "value"))
            self.blocks.append(
                (
                    make_layer(*pair(*projections)),  # all three in one product
                    make_layer(*pair(f"{at}.attention.output.dense")),
                    pair(f"{at}.attention.output.LayerNorm"),
                    make_layer(*pair(f"{at}.intermediate.dense"), activation="gelu"),
                    make_layer(*pair(f"{at}.output.dense")),
                    pair(f"{at}.output.LayerNorm"),
                )
            )

    def __call__(self, tokens: Any, padding: Any) -> Any:
        x = self.normalise(tokens.reshape(-1, tokens.shape[-1]), *self.first_norm)
        for qkv, mix, attention_norm, up, down, output_norm in self.blocks:
            x = self.normalise(mix(self.attend(qkv(x), padding), residual=x), *attention_norm)
            x = self.normalise(down(up(x), residual=x), *output_norm)
        return x.reshape(tokens.shape)

    def normalise(self, x: Any, gain: Any, shift: Any) -> Any:
        share = 1 / x.shape[-1]
        x = x - x.sum(axis=-1, keepdims=True) * share
        return (
            x / xp.sqrt((x * x).sum(axis=-1, keepdims=True) * share + self.epsilon) * gain + shift
        )

    def attend(self, qkv: Any, padding: Any) -> Any:
        texts, length = padding.shape[0], padding.shape[-1]
        parts = qkv.reshape(texts, length, 3, self.heads, -1)
        query, key, value = (parts[:, :, index].swapaxes(1, 2) for index in range(3))
        scores = query @ key.swapaxes(2, 3) * query.shape[-1] ** -0.5 + padding
        shares = xp.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = shares / shares.sum(axis=-1, keepdims=True) @ value
        return mixed.swapaxes(1, 2).reshape(texts * length, -1)
