"""Checks `from_gptq` and `from_awq` against checkpoints that GPTQModel writes. It needs no GPU.

    python scripts/check_checkpoints.py write FOLDER     after `pip install gptqmodel`
    python scripts/check_checkpoints.py check FOLDER     needs fuselt and safetensors

The two may run in different environments. The first quantises one block of a real model in each
way below, loads it again, and records the weights that its layers multiply by. Choose a folder
outside the checkout: it takes about 1 GB.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # 576 wide, so groups of 128 are ragged
SETTINGS = ("format", "group_size", "sym", "desc_act")
CASES = [
    ("gptq", 128, True, False),
    ("gptq", 128, True, True),
    ("gptq", 128, False, False),
    ("gptq", 128, False, True),
    ("gptq", -1, False, True),
    ("gptq_v2", 32, True, False),
    ("gptq_v2", 64, False, False),
    ("gptq_v2", 128, False, True),
    ("gemm", 64, False, False),
]


def write(folder):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # with few cores, its default is too low
    import torch
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    source = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=1, dtype=torch.float16)
    # Rows of one sign get the zero points 0 and 15, and version 1 has no plain way to store a 0.
    rows = source.model.layers[0].mlp.up_proj.weight.data
    rows[::5].abs_()
    rows[1::7].abs_().neg_()
    source.save_pretrained(folder / "source")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "source")
    tokens = torch.randint(40_000, (8, 256)).tolist()
    texts = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in tokens]

    for case in CASES:
        settings = dict(zip(SETTINGS, case, strict=True))
        is_awq, target = case[0] == "gemm", folder / "_".join(map(str, case))
        settings |= {"quant_method": "awq"} if is_awq else {"act_group_aware": False}
        config = QuantizeConfig(bits=4, device="cpu", **settings)
        model = GPTQModel.load(str(folder / "source"), config)
        backend = BACKEND.TORCH_AWQ if is_awq else BACKEND.TORCH
        model.quantize(texts, backend=backend)
        model.save(str(target))
        stored = load_file(target / "model.safetensors")
        dtype = stored["model.layers.0.mlp.up_proj.scales"].dtype
        model = GPTQModel.load(str(target), backend=backend, device="cpu", dtype=dtype)
        weights = {
            name: layer(torch.eye(layer.in_features, dtype=dtype)).T.contiguous()
            for name, layer in model.model.named_modules()
            if hasattr(layer, "qweight")
        }
        save_file(weights, target / "expected.safetensors")


def read_gptq(qweight, qzeros, scales, g_idx, version, group_size):
    """Load a layer. If it is refused, convert its zero points as the error says for GPTQModel."""
    import fuselt

    load = partial(fuselt.Quantized.from_gptq, qweight, g_idx=g_idx, group_size=group_size)
    try:
        return load(qzeros, scales, version=version)
    except ValueError as error:
        if "writers disagree" not in str(error):
            raise
        return load(qzeros + 0x11111111, scales, version=2)


def check(folder):
    import numpy as np
    from safetensors.numpy import load_file

    import fuselt

    results = []
    for path in sorted(folder.glob("*/expected.safetensors")):
        tensors = load_file(path.with_name("model.safetensors"))
        config = json.loads(path.with_name("config.json").read_text())["quantization_config"]
        version = 2 if config.get("checkpoint_format") == "gptq_v2" else 1
        group_size = config["group_size"]
        wrong = total = zeros = reordered = 0
        for name, expected in load_file(path).items():
            parts = [tensors[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")]
            if config["quant_method"] == "awq":
                weights = [fuselt.Quantized.from_awq(*parts, group_size=group_size)]
            else:
                g_idx = tensors[f"{name}.g_idx"]
                is_sorted = (np.diff(g_idx) >= 0).all()
                reordered += not is_sorted
                choices = [g_idx, None] if is_sorted else [g_idx]
                weights = [read_gptq(*parts, g, version, group_size) for g in choices]
            identity = np.eye(expected.shape[1], dtype=expected.dtype)
            for weight in weights:
                for values in (weight.dequantize(), fuselt.Linear(weight)(identity).T):
                    wrong, total = wrong + (values != expected).sum(), total + expected.size
            zeros += (weights[0].zero_point == 0).sum()
        print(
            f"{path.parent.name}: {wrong} of {total} values differ; "
            f"{reordered} layers are reordered, and {zeros} zero points are 0"
        )
        results.append(total and not wrong)
    if not (results and all(results)):
        sys.exit("Failed" if results else f"{folder} has no checkpoints; run `write` first")


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("write", "check"):
        sys.exit(__doc__)
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))
