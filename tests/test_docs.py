"""The manual's code runs, its links lead somewhere, and its tables follow the code."""

import dataclasses
import importlib.util
import inspect
import json
import pathlib
import re
from typing import NamedTuple

import pytest

import fuselt
from fuselt._backends.cublas.config import LibraryConfig
from fuselt._backends.cublas.defects import ANY, DEFECTS, RELU_LOSES_NAN
from fuselt._backends.cublas.runtime.verdicts import FILE_NAME, Verdicts
from fuselt._problem.activations import ACTIVATIONS
from fuselt._tuning.store import Store

ROOT = pathlib.Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "src" / "fuselt"
PAGES = sorted(
    str(path.relative_to(ROOT)) for pattern in ("*.md", "docs/*.md") for path in ROOT.glob(pattern)
)
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    line: int
    code: str

    def uses(self, module):
        return re.search(rf"\b(import|from) {module}\b|\b{module}\.", self.code) is not None

    @property
    def needs_gpu(self):
        return self.uses("cupy") or self.uses("torch")


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page, language="python"):
    text = read(page)
    return [
        Block(page, text.count("\n", 0, match.start(2)), match[2])
        for match in FENCED.finditer(text)
        if match[1] == language
    ]


def execute(blocks):
    """Run blocks in one namespace, with the page's own line numbers in tracebacks."""
    namespace = {"__name__": "manual"}
    for block in blocks:
        exec(compile("\n" * block.line + block.code, ROOT / block.page, "exec"), namespace)


def runs():
    """Yield, for each page, the blocks that run anywhere, those with CuPy, and all of them."""
    for page in PAGES:
        blocks = blocks_of(page)
        anywhere = [block for block in blocks if not block.needs_gpu]
        without_torch = [block for block in blocks if not block.uses("torch")]
        if anywhere:
            yield pytest.param(anywhere, id=page)
        if without_torch != anywhere:
            yield pytest.param(without_torch, id=f"{page}-cupy", marks=pytest.mark.gpu)
        if blocks != without_torch:
            marks = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.xdist_group("torch")]
            yield pytest.param(blocks, id=f"{page}-torch", marks=marks)


@pytest.mark.parametrize("blocks", list(runs()))
@pytest.mark.usefixtures("restore_options")
def test_the_code_runs(blocks, tmp_path, monkeypatch):
    assert any("assert " in block.code for block in blocks), "the page checks none of its results"
    if any(block.uses("dask") for block in blocks) and not importlib.util.find_spec("dask"):
        pytest.skip("Dask is not installed")
    uses_torch = any(block.uses("torch") for block in blocks)
    if uses_torch and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    monkeypatch.chdir(tmp_path)
    execute(blocks)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCED.sub("", read(page))):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    pages = [page for page in PAGES if page.startswith("docs")]
    assert [page for page in pages if f"]({page})" not in read("README.md")] == []


def table_under(page, heading):
    """Return the cells of the table in a section, without its head or any backquotes."""
    section = read(page).split(f"\n## {heading}\n")[1].split("\n#")[0].replace("`", "")
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def where(defect):
    def spelt(span):
        first, stop = (".".join(map(str, version)) for version in span)
        return f"before {stop}" if first == "0" else f"from {first}, before {stop}"

    kinds = {"cuBLAS": defect.versions, "compute capability": defect.capabilities}
    limited = {what: spans for what, spans in kinds.items() if spans != (ANY,)}
    limits = (f"{what} {', or '.join(map(spelt, spans))}" for what, spans in limited.items())
    return "; ".join(limits) or "any"


def test_the_table_of_defects_is_the_code_s():
    rows = table_under("docs/correctness.md", "cuBLAS defects that fuselt avoids")
    expected = [[d.name, d.description, where(d), d.source] for d in DEFECTS]
    assert [row[:4] for row in rows] == expected
    assert [row[4].startswith("warns") for row in rows] == [d.needs_upgrade for d in DEFECTS]


def test_every_option_is_listed_with_its_default():
    listed = {name: default for name, default, _ in table_under("docs/api.md", "Options")}
    defaults = dataclasses.asdict(fuselt.Options())
    assert list(listed) == list(defaults)
    del defaults["tuning_cache"]  # it depends on the user
    for name, default in defaults.items():
        assert listed[name].startswith(repr(default).replace("'", '"')), name


def test_every_activation_is_listed():
    names = " ".join(row[0] for row in table_under("docs/api.md", "Activations"))
    assert set(re.findall(r'"(\w+)"', names)) == set(ACTIVATIONS)


def test_every_kernel_is_listed():
    listed = {name for name, _ in table_under("docs/api.md", "Kernel names")}
    assert listed == {f"fuselt_{path.stem}" for path in PACKAGE.rglob("*.cu")}


def test_every_part_of_the_package_is_in_the_table_of_layers():
    listed = " ".join(row[1] for row in table_under("CONTRIBUTING.md", "Layout"))
    sources = [*PACKAGE.glob("*/__init__.py"), *PACKAGE.glob("_[!_]*.py")]
    parts = {path.relative_to(PACKAGE).parts[0] for path in sources}
    assert set(listed.replace(",", "").split()) == parts


def test_the_files_that_contributors_are_sent_to_exist():
    paths = re.findall(r"`([\w.]+/[\w/.]+\.(?:py|pyx|cu|cuh))`", read("CONTRIBUTING.md"))
    assert [p for p in paths if not ((ROOT / p).exists() or (PACKAGE / p).exists())] == []


@pytest.mark.parametrize("name", ["linear", "matmul", "Linear", "linear_vjp", "quantize"])
def test_signatures_are_the_code_s(name):
    parameters = inspect.signature(getattr(fuselt, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert f"`{name}{bare}`".replace("'", '"') in read("docs/api.md")


def test_the_tuning_file_is_as_shown(tmp_path):
    (block,) = blocks_of("docs/api.md", "json")
    shown = json.loads(block.code)
    ((section, choices),) = shown["choices"].items()
    store = Store(tmp_path)
    store.put(section, *choices, {"cublaslt": LibraryConfig()})
    assert json.loads(store.path.read_text()) == shown


def test_the_verdict_file_is_as_shown(tmp_path):
    (block,) = blocks_of("docs/api.md", "jsonl")
    Verdicts(tmp_path / FILE_NAME).put("<digest>", (RELU_LOSES_NAN,))
    assert (tmp_path / FILE_NAME).read_text() == block.code
    assert f"`{FILE_NAME}`" in read("docs/api.md")
