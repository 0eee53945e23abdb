"""Rank sentences against a query with all-MiniLM-L6-v2, every linear layer on fuselt."""

import argparse
from functools import partial
from typing import Any

import _hub as hub
import _minilm as minilm
import numpy as np
from _common import ON_GPU, microseconds, say_where, to_host
from _minilm_reference import hidden_states


def plain_cupy_layer(weight: Any, bias: Any, activation: str | None = None) -> Any:
    from cupyx.scipy.special import erf

    def layer(x: Any, residual: Any = None) -> Any:
        z = x @ weight.T + bias
        if activation == "gelu":
            z = z * (erf(z * 0.5**0.5) + 1.0) * 0.5
        return z if residual is None else z + residual

    return layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    hub.add_model_argument(parser, minilm.MODEL)
    model = hub.load(parser.parse_args().model)
    say_where()

    ids, mask = minilm.tokenize(model, [minilm.QUERY, *minilm.SENTENCES])
    encoder, inputs = minilm.Encoder(model), minilm.look_up(model, ids, mask)
    hidden = to_host(encoder(*inputs))
    query, *others = minilm.pool(hidden, mask)
    ranking = sorted(zip(np.dot(others, query), minilm.SENTENCES, strict=True), reverse=True)
    print(f"\n{minilm.QUERY}")
    for similarity, sentence in ranking:
        print(f"{similarity:7.3f}  {sentence}")
    assert ranking[0][1].startswith("Tensor cores")

    texts = (row[real] for row, real in zip(ids, mask, strict=True))
    expected = np.vstack([hidden_states(model.config, model.weights, text) for text in texts])
    difference = np.abs(hidden[mask] - expected).max()
    print(f"\nThe float32 hidden states are within {difference:.1e} of a float64 run.")
    assert difference < 1e-4

    if ON_GPU:
        plain = minilm.Encoder(model, plain_cupy_layer)
        assert np.abs(to_host(plain(*inputs))[mask] - expected).max() < 1e-3
        for copies in (1, 32):
            batch = minilm.look_up(model, np.tile(ids, (copies, 1)), np.tile(mask, (copies, 1)))
            turns = [
                [microseconds(partial(e, *batch), 3) for e in (encoder, plain)] for _ in range(3)
            ]
            ours, theirs = np.median(turns, axis=0) / 1e3
            print(f"{len(ids) * copies:4} texts: {ours:.2f} ms, and {theirs:.2f} ms in plain CuPy")


if __name__ == "__main__":
    main()
