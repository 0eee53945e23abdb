"""Save what the example's language model computes in float32, for test_examples.py to judge.

It is a script because the examples choose between CuPy and NumPy when they are imported.
"""

import argparse
import pathlib
import sys

import numpy as np

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[2] / "examples"))

from _common import ON_GPU, say_where, to_host
from _hub import load
from _smollm import MODEL, LanguageModel
from generate_text import TEXT

parser = argparse.ArgumentParser()
parser.add_argument("--model", default=MODEL)
checkpoint = load(parser.parse_args().model)
say_where()
model = LanguageModel(checkpoint, np.float32)
prompt = checkpoint.tokenizer.encode(TEXT).ids
logits = model.logits(prompt)
generated, _ = model.generate(prompt, 8, model.step)
if ON_GPU:
    assert model.generate(prompt, 8, model.captured_step())[0] == generated
np.savez(
    "logits.npz",
    prompt=prompt,
    logits=logits,
    generated=generated,
    step_logits=to_host(model.step_logits),
)
