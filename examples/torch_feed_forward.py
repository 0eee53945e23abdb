"""Swap the feed-forward layers of a `transformers` model for fuselt's; check and time both."""

import argparse
import copy
from functools import partial

import _hub as hub
import _minilm as minilm
import numpy as np
import torch
import transformers
from _common import ON_GPU, microseconds

import fuselt.torch

# Both models round at about the same places, so their errors should be alike. A wrong term in a
# result or a gradient makes its error many times larger.
MOST_ERROR_RATIO = 3


def with_fused_layers(model: torch.nn.Module) -> torch.nn.Module:
    model, fuse = copy.deepcopy(model), fuselt.torch.Linear.from_module
    for layer in model.encoder.layer:
        layer.intermediate.dense = fuse(layer.intermediate.dense, activation="gelu")
        layer.intermediate.intermediate_act_fn = torch.nn.Identity()
        layer.output.dense = fuse(layer.output.dense)
    return model


@torch.no_grad()
def infer(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(ids).last_hidden_state


def train(model: torch.nn.Module, ids: torch.Tensor) -> None:
    model.zero_grad()
    model(ids).last_hidden_state.square().mean().backward()


def results(model: torch.nn.Module, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the output, and each gradient under its parameter's name."""
    train(model, ids)
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": infer(model, ids), **gradients}


def error(result: torch.Tensor, exact: torch.Tensor) -> float:
    """Return the root mean square error of a result, which may hold many copies of `exact`."""
    return (result.reshape(-1, *exact.shape) - exact).square().mean().sqrt().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    hub.add_model_argument(parser, minilm.MODEL)
    name = parser.parse_args().model
    if ON_GPU and torch.cuda.is_available():
        print("Running on the GPU, in bfloat16.")
        device, dtype, texts, copies, repeats = "cuda", torch.bfloat16, 7, 64, 3
    else:
        print("No GPU was found, so this runs on the CPU, in float32, where nothing is fused.")
        device, dtype, texts, copies, repeats = "cpu", torch.float32, 1, 1, 1

    transformers.logging.disable_progress_bar()
    original = transformers.AutoModel.from_pretrained(name).to(device, dtype).eval()  # no dropout
    fused = with_fused_layers(original)

    # The same sentences in different orders are equally long, so they need no padding.
    passages = [" ".join(np.roll(minilm.SENTENCES, turn)) for turn in range(texts)]
    ids = torch.tensor(minilm.tokenize(hub.load(name), passages)[0], device=device)
    batch = ids.repeat(copies, 1)

    exact = results(copy.deepcopy(original).double(), ids)  # copies do not change a mean loss
    ours, theirs = results(fused, batch), results(original, batch)
    ratios = {key: error(ours[key], e) / error(theirs[key], e) for key, e in exact.items()}
    print("\nThe error against float64, over the original model's:")
    print(f"{ratios['output']:6.2f} in the output")
    worst = max(ratios.keys() - {"output"}, key=ratios.get)
    print(f"{ratios[worst]:6.2f} in the worst of {len(ratios) - 1} gradients, {worst}")
    assert all(ratio < MOST_ERROR_RATIO for ratio in ratios.values()), ratios

    print(f"\nFor a batch of {len(batch)} x {batch.shape[1]} tokens:")
    for label, work in (("inference", infer), ("training step", train)):
        calls = [partial(work, model, batch) for model in (fused, original)]
        turns = [[microseconds(call, repeats) for call in calls] for _ in range(repeats)]
        after, before = np.median(turns, axis=0) / 1e3
        print(f"{label:>14}: {after:.2f} ms, and {before:.2f} ms before ({before / after:.2f}x)")


if __name__ == "__main__":
    main()
