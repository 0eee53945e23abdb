"""Imports run downwards only, and the package shows no more than its contract."""

import ast
import graphlib
import pathlib
import re

import fuselt
from fuselt._backends import BACKENDS
from support import run_python

PACKAGE = pathlib.Path(__file__).parents[1] / "src" / "fuselt"  # a wheel has no Cython sources
SOURCES = sorted(path for kind in ("py", "pyx", "pxd") for path in PACKAGE.rglob(f"*.{kind}"))

# From the bottom up. A part may import itself and those on earlier lines.
LAYERS = [
    {"_errors", "_files", "_dtypes", "_cuda"},
    {"_libraries", "_options", "_problem"},
    {"lt", "_jit"},
    {"_plan"},
    {"_passes", "_runtime"},
    {"_rewrites", "_frameworks"},
    {"_backends", "_planner"},
    {"_operations"},
    {"_settings", "_tuning"},
    {"_dispatch"},
    {"_api"},
    {"torch"},
    {"__init__"},
    {"_cli"},
    {"__main__"},
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}

# These may touch a GPU, as may each backend's `runtime` folder. All the rest is planning code.
GPU_CODE = {
    "_api", "_cli", "_dispatch", "_frameworks", "_jit.compiler", "_libraries", "_runtime",
    "_tuning", "lt", "torch",
}  # fmt: skip

# The only imports of a backend's modules from outside it. Each reports on cuBLAS to the user.
IMPORTS_OF_A_BACKEND = {
    ("_api.explanation", "_backends.cublas.step"),
    ("_cli.info", "_backends.cublas.defects"),
    ("_cli.info", "_backends.cublas.runtime.verdicts"),
}

CONTRACT = """
    linear matmul matmul_reduce matmul_topk matmul_chain mlp mlp_vjp
    activation Linear linear_vjp Gradients quantize Quantized
    explain Explanation options set_options get_options Options lt
    FuseltError CublasError UnsupportedError LibraryNotFoundError FallbackWarning
"""

_CYTHON_IMPORT = re.compile(r"^\s*((?:from [\w.]+ )?)c?(import (?:\([^)]*\)|[^\n]*))", re.MULTILINE)


def module_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path) for path in SOURCES}


def names_imported(path):
    """Yield the dotted name of all that a file imports, inside functions too."""
    text = path.read_text()
    if path.suffix != ".py":
        text = "\n".join(map("".join, _CYTHON_IMPORT.findall(text)))
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_imported(path):
    """Yield the modules of ours that a file imports."""
    for name in names_imported(path):
        top, *parts = name.split(".")
        if top == "fuselt":
            prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
            yield next((prefix for prefix in prefixes if prefix in MODULES), "__init__")


def part_of(module):
    return module.partition(".")[0]


def backend_of(module):
    """Return the folder under `_backends` that holds a module, or None."""
    part, *rest = module.split(".")
    return rest[0] if part == "_backends" and rest else None


def is_gpu_code(module):
    if backend_of(module):
        return module.split(".")[2:3] == ["runtime"]
    return module in GPU_CODE or part_of(module) in GPU_CODE


IMPORTS = {(module_of(path), module) for path in SOURCES for module in modules_imported(path)}


def test_every_part_has_a_layer():
    assert {part_of(module) for module in MODULES} == set(HEIGHTS)


def test_cython_s_imports_are_seen():
    found = set(modules_imported(PACKAGE / "_dispatch" / "dispatcher.pyx"))
    assert {"_dispatch.keys", "_dispatch.fallback", "_settings"} <= found


def test_imports_run_downwards():
    upwards = [
        f"{path.relative_to(PACKAGE)} imports {module}"
        for path in SOURCES
        for own in [part_of(module_of(path))]
        for module in modules_imported(path)
        if part_of(module) != own and HEIGHTS[part_of(module)] >= HEIGHTS[own]
    ]
    assert upwards == []


def test_no_modules_import_each_other():
    graph = {module: set() for module in MODULES}
    for path in SOURCES:
        graph[module_of(path)] |= set(modules_imported(path)) - {module_of(path)}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES  # raises on a cycle


def test_the_backends_are_folders_and_only_the_list_is_beside_them():
    folders = {path.parent.name for path in (PACKAGE / "_backends").glob("*/__init__.py")}
    assert {backend_of(module) for module in MODULES} - {None} == folders
    assert {type(backend).__module__.split(".")[2] for backend in BACKENDS} == folders


def test_no_backend_imports_another_or_the_list():
    across = {
        (importer, module)
        for importer, module in IMPORTS
        if backend_of(importer) and part_of(module) == "_backends"
        if backend_of(module) != backend_of(importer)
    }
    assert across == set()


def test_no_backend_names_another():
    folders = {}
    for backend in BACKENDS:
        folders.setdefault(backend.name, set()).add(type(backend).__module__.split(".")[2])
    named = {
        (module_of(path), node.value)
        for path in SOURCES
        if path.suffix == ".py" and backend_of(module_of(path))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in folders
        if backend_of(module_of(path)) not in folders[node.value]
    }
    assert named == set()


def test_the_rest_knows_the_backends_only_through_their_list():
    inwards = {
        (importer, module)
        for importer, module in IMPORTS
        if backend_of(module) and part_of(importer) != "_backends"
    }
    assert inwards == IMPORTS_OF_A_BACKEND


def test_planning_knows_nothing_of_cupy_or_the_compiler():
    assert GPU_CODE <= MODULES
    forbidden = ("cupy", "cuda", "fuselt._libraries", "fuselt._jit.compiler")
    importers = {
        module_of(path)
        for path in SOURCES
        if any(name.startswith(forbidden) for name in names_imported(path))
    }
    assert {"_runtime.device", "_backends.cublas.runtime.trials"} <= importers  # they are seen
    assert {module for module in importers if not is_gpu_code(module)} == set()


def test_only_its_own_part_imports_pytorch():
    importers = {
        part_of(module_of(path))
        for path in SOURCES
        if "torch" in map(part_of, names_imported(path))
    }
    assert importers == {"torch"}


def test_of_planning_code_only_a_library_s_step_imports_the_runtime():
    importers = {importer for importer, module in IMPORTS if part_of(module) == "_runtime"}
    assert {module for module in importers if not is_gpu_code(module)} == {"_backends.cublas.step"}


def test_importing_and_computing_on_the_host_load_neither_cupy_nor_cuda():
    code = """
        import sys
        import numpy
        import fuselt

        fuselt.linear(numpy.ones((2, 3)), numpy.ones((4, 3)), activation="relu")
        print([name for name in sys.modules if name.startswith(("cupy", "torch"))])
        print([line for line in open("/proc/self/maps") if "libcu" in line or "libnvrtc" in line])
    """
    assert run_python(code).stdout.split() == ["[]", "[]"]


def test_the_public_names_are_the_contract_s():
    public = {name for name in vars(fuselt) if not name.startswith("_")}
    public.discard("torch")  # it appears when first used, and `import *` must not load it
    assert public == set(fuselt.__all__) == set(CONTRACT.split())
