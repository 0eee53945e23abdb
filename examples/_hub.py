"""Reading a model from the Hugging Face Hub, or from a folder."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

FILES = ("config.json", "tokenizer.json", "model.safetensors")


class Model(NamedTuple):
    config: dict[str, Any]
    tokenizer: Any
    weights: dict[str, np.ndarray]


def add_model_argument(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--model",
        default=default,
        help=f"a name on the Hugging Face Hub, or a folder with {', '.join(FILES)}",
    )


def load(name: str) -> Model:
    """Read the model from a folder, or download it. Weights become float32."""
    if Path(name).is_dir():
        paths = [Path(name, file) for file in FILES]
    else:
        from huggingface_hub import hf_hub_download

        paths = [Path(hf_hub_download(name, file)) for file in FILES]
    config, vocabulary, weights = paths
    tokenizer = Tokenizer.from_file(str(vocabulary))
    return Model(
        json.loads(config.read_text()),
        tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer,  # tokenizers >= 1.0
        {key: value.astype(np.float32) for key, value in load_file(weights).items()},
    )
