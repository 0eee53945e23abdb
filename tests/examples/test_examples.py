"""Every example runs as a user would run it. Each checks its own result."""

import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fuselt

EXAMPLES = pathlib.Path(__file__).resolve().parents[2] / "examples"
TORCH_SCRIPTS = sorted(path.name for path in EXAMPLES.glob("torch_*.py"))
SCRIPTS = sorted({path.name for path in EXAMPLES.glob("[!_]*.py")} - {*TORCH_SCRIPTS})
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Offline, these variables name the folders that hold the scripts' models.
MODEL_VARIABLES = {
    "generate_text.py": "FUSELT_TEST_LANGUAGE_MODEL",
    "precision_modes.py": "FUSELT_TEST_MODEL",
    "save_logits.py": "FUSELT_TEST_LANGUAGE_MODEL",
    "sentence_encoder.py": "FUSELT_TEST_MODEL",
    "torch_feed_forward.py": "FUSELT_TEST_MODEL",
}
CHARTS = {
    "gaussian_process.py": "gaussian_process.png",
    "kmeans.py": "kmeans.png",
    "neighbours.py": "neighbours.png",
    "precision_modes.py": "precision_modes.png",
    "siren.py": "siren.png",
    "train_digits.py": "digits_loss.png",
}
NEED_A_GPU = ("binding.py", "fp16_flags.py", "swiglu_decode.py")

pytestmark = pytest.mark.slow


def run(script, folder, **environment):
    """Run a script from another folder, check what it leaves there, and return what it prints."""
    command = [sys.executable, str(script)]
    if script.name in MODEL_VARIABLES and (model := os.environ.get(MODEL_VARIABLES[script.name])):
        command += ["--model", str(pathlib.Path(model).resolve())]
    if script.name in CHARTS:
        command += ["--out", "charts"]
    # Relative entries would lose their meaning in the other folder.
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [*map(pathlib.Path, entries), pathlib.Path(fuselt.__file__).parents[1]]
    environment["PYTHONPATH"] = os.pathsep.join(str(path.resolve()) for path in paths)
    process = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    print(process.stdout)
    assert process.returncode == 0, process.stderr
    assert "FallbackWarning" not in process.stderr, process.stderr
    if script.name in CHARTS:
        assert (folder / "charts" / CHARTS[script.name]).read_bytes().startswith(b"\x89PNG")
    return process.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCRIPTS)
def test_on_the_gpu(name, tmp_path):
    output = run(EXAMPLES / name, tmp_path)
    assert "runs on NumPy" not in output
    assert "needs a GPU" not in output


@pytest.mark.parametrize("name", SCRIPTS)
def test_with_no_gpu(name, tmp_path):
    output = run(EXAMPLES / name, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert ("GPU" if name in NEED_A_GPU else "runs on NumPy") in output


@pytest.mark.parametrize("place", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", TORCH_SCRIPTS)
def test_in_pytorch(name, place, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    hidden_gpu = {"CUDA_VISIBLE_DEVICES": ""} if place == "host" else {}
    output = run(EXAMPLES / name, tmp_path, **hidden_gpu)
    assert ("runs on the CPU" if place == "host" else "Running on the GPU") in output


def test_the_quick_start_needs_no_other_file_and_no_cupy(tmp_path):
    (tmp_path / "cupy.py").write_text("raise ModuleNotFoundError('no cupy', name='cupy')\n")
    script = pathlib.Path(shutil.copy(EXAMPLES / "quickstart.py", tmp_path))
    assert "runs on NumPy" in run(script, tmp_path)


@pytest.mark.parametrize("place", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_language_model_matches_transformers(place, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    hidden_gpu = {"CUDA_VISIBLE_DEVICES": ""} if place == "host" else {}
    output = run(
        pathlib.Path(__file__).resolve().with_name("save_logits.py"), tmp_path, **hidden_gpu
    )
    assert ("runs on NumPy" in output) == (place == "host")
    with np.load(tmp_path / "logits.npz") as file:
        ours = dict(file)

    name = os.environ.get("FUSELT_TEST_LANGUAGE_MODEL") or LANGUAGE_MODEL
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, torch_dtype=torch.float32)
    tokens = [*ours["prompt"].tolist(), *ours["generated"].tolist()]
    with torch.no_grad():
        expected = reference(torch.tensor([tokens[:-1]])).logits[0].numpy()

    length = len(ours["prompt"])
    at_once = np.abs(ours["logits"] - expected[:length]).max()
    from_the_cache = np.abs(ours["step_logits"] - expected[-1]).max()
    print(f"The logits differ by {at_once:.1e}, and by {from_the_cache:.1e} after decoding.")
    assert at_once < 1e-3
    assert from_the_cache < 1e-3
    assert tokens[length:] == expected[length - 1 :].argmax(axis=-1).tolist()
