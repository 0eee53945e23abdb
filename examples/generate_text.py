"""Generate text with SmolLM2 in bfloat16, int8 and int4, every linear layer on fuselt."""

import argparse
import textwrap
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from _common import ON_GPU, say_where
from _hub import add_model_argument, load
from _smollm import MODEL, LanguageModel
from ml_dtypes import bfloat16

import fuselt

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
QUESTION = "Why is the sky blue?"
TOKENS = 128 if ON_GPU else 4
TEXT = (
    "The village stands where the river meets the sea. For hundreds of years its people lived by "
    "fishing, and every morning the boats left the harbour before the sun came up. When the "
    "railway arrived, visitors began to come from the city to spend the summer on the beach. Some "
    "of the fishermen sold their boats and opened hotels, while others took the visitors out to "
    "see the seals. Today only a few families still fish for a living. The old lighthouse is now "
    "a museum, where children can climb the stairs to the top and learn how the lamp once guided "
    "ships safely home through the storms of winter."
)


def int8_layer(weight: Any, activation: str | None = None) -> fuselt.Linear:
    # A language model's activations have outliers, so only the weight is quantised.
    quantized = fuselt.quantize(weight, "int8", per="row")
    return fuselt.Linear(quantized, activation=activation, quantize_input=False)


def int4_layer(weight: Any, activation: str | None = None) -> fuselt.Linear:
    return fuselt.Linear(fuselt.quantize(weight, "int4", per=(1, 64)), activation=activation)


# How each mode makes a layer, and a bound on its perplexity.
MODES = {"bfloat16": (fuselt.Linear, 21), "int8": (int8_layer, 21.5), "int4": (int4_layer, 29)}


def perplexity(model: LanguageModel, tokens: Sequence[int]) -> float:
    logits = model.logits(tokens[:-1]).astype(np.float64)
    surprises = np.log(np.exp(logits).sum(axis=-1)) - logits[range(len(logits)), tokens[1:]]
    return float(np.exp(surprises.mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_argument(parser, MODEL)
    parser.add_argument("--prompt", default=QUESTION, help="what to ask the model")
    arguments = parser.parse_args()
    checkpoint = load(arguments.model)
    tokenizer, end = checkpoint.tokenizer, checkpoint.config["eos_token_id"]
    prompt, text = (tokenizer.encode(each).ids for each in (CHAT.format(arguments.prompt), TEXT))
    say_where()
    print(f"\n{arguments.prompt}")

    for mode, (make_layer, bound) in MODES.items():
        model = LanguageModel(checkpoint, bfloat16, make_layer)
        score = perplexity(model, text)
        if ON_GPU:
            model.generate(prompt, 1, model.step)  # the first step plans and compiles
        tokens, rate = model.generate(prompt, TOKENS, model.step)
        speed = f"{rate:.1f} tokens a second"
        if ON_GPU:
            replay = model.captured_step()
            model.generate(prompt, 1, replay)  # the first launch uploads the graph
            replayed, graph_rate = model.generate(prompt, TOKENS, replay)
            assert replayed == tokens
            speed = f"{graph_rate:.0f} tokens a second as a graph, and {rate:.0f} call by call"

        answer = tokenizer.decode(list(takewhile(lambda token: token != end, tokens)))
        print(f"\n{mode}: perplexity {score:.2f}; {speed}")
        print(textwrap.indent(textwrap.fill(answer + "..." * (end not in tokens), 96), "    "))
        assert score < bound


if __name__ == "__main__":
    main()
