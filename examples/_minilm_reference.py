"""The encoder again, sharing no code with it: plain NumPy, float64, one text and head at a time."""

import math
from typing import Any

import numpy as np

_erf = np.vectorize(math.erf, otypes=[np.float64])


def hidden_states(config: dict[str, Any], weights: dict[str, np.ndarray], ids: np.ndarray) -> Any:
    """Return the last layer's state for each token of one text with no padding."""

    def dense(x: np.ndarray, name: str) -> np.ndarray:
        return x @ weights[f"{name}.weight"].astype(np.float64).T + weights[f"{name}.bias"]

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        deviation = np.sqrt(x.var(axis=1, keepdims=True) + config["layer_norm_eps"])
        standard = (x - x.mean(axis=1, keepdims=True)) / deviation
        return standard * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def attend(query: np.ndarray, key: np.ndarray, value: np.ndarray) -> np.ndarray:
        shares = np.exp(query @ key.T / math.sqrt(key.shape[1]))
        return shares @ value / shares.sum(axis=1, keepdims=True)

    x = weights["embeddings.word_embeddings.weight"][ids].astype(np.float64)
    x += weights["embeddings.position_embeddings.weight"][: len(ids)]
    x = norm(x + weights["embeddings.token_type_embeddings.weight"][0], "embeddings")
    for index in range(config["num_hidden_layers"]):
        at = f"encoder.layer.{index}"
        by_head = (
            np.hsplit(dense(x, f"{at}.attention.self.{part}"), config["num_attention_heads"])
            for part in ("query", "key", "value")
        )
        mixed = np.hstack(list(map(attend, *by_head)))
        x = norm(x + dense(mixed, f"{at}.attention.output.dense"), f"{at}.attention.output")
        z = dense(x, f"{at}.intermediate.dense")
        z *= (1 + _erf(z / math.sqrt(2))) / 2
        x = norm(x + dense(z, f"{at}.output.dense"), f"{at}.output")
    return x
