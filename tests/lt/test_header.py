"""Our declarations against NVIDIA's headers, those of the library in use, by the C compiler."""

import enum
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from cuda import pathfinder

from fuselt import lt
from fuselt._libraries import loading

OURS = Path(__file__).parents[2] / "include" / "fuselt_cublas.h"
SOURCE = OURS.read_text()
PREFIXES = {
    lt.ComputeType: "CUBLAS_",
    lt.DataType: "CUDA_",
    lt.EmulationStrategy: "CUBLAS_EMULATION_STRATEGY_",
    lt.Epilogue: "CUBLASLT_EPILOGUE_",
    lt.MantissaControl: "CUDA_EMULATION_MANTISSA_CONTROL_",
    lt.MathMode: "CUBLAS_",
    lt.MatrixScale: "CUBLASLT_MATMUL_MATRIX_SCALE_",
    lt.Operation: "CUBLAS_OP_",
    lt.Order: "CUBLASLT_ORDER_",
    lt.PointerMode: "CUBLASLT_POINTER_MODE_",
    lt.ReductionScheme: "CUBLASLT_REDUCTION_SCHEME_",
    lt.SpecialValuesSupport: "CUDA_EMULATION_SPECIAL_VALUES_SUPPORT_",
    lt.Status: "CUBLAS_STATUS_",
}
IRREGULAR = {"DISALLOW_REDUCED_PRECISION_REDUCTION": "CUBLAS_MATH_"}
# Parts of the C names that each version of cuBLAS introduced.
ADDED_IN = {
    (12, 9): (
        "COMPUTE_32F_EMULATED_16BFX9",
        "FP32_EMULATED_BF16X9_MATH",
        "CUBLAS_EMULATION_STRATEGY_",
        "FLOATING_POINT_EMULATION_SUPPORT",
        "OUTER_VEC_32F",
        "VEC128_32F",
        "BLK128x128_32F",
    ),
    (13, 1): ("_EMULATED_FIXEDPOINT", "CUDA_EMULATION_", "EMULATION_DESC", "cublasLtEmulationDesc"),
}
# cuBLAS's headers include the runtime's, which in turn want the compiler's. These few names are
# all that they use of them, so the wheels that fuselt runs on are enough for this test.
STAND_INS = {
    "driver_types.h": """
        #define __host__
        #define __inline__ inline
        typedef struct CUstream_st* cudaStream_t;
    """,
    "cuComplex.h": """
        typedef struct { float x, y; } cuComplex;
        typedef struct { double x, y; } cuDoubleComplex;
    """,
    "cuda_fp16.h": "",
    "cuda_bf16.h": "",
}


def is_in_library(text):
    """Return whether the library in use is recent enough for every C name in `text`."""
    newer = (parts for version, parts in ADDED_IN.items() if lt.version() < version)
    return not any(part in text for parts in newer for part in parts)


@pytest.fixture(scope="module")
def run_c(tmp_path_factory):
    """Return a function that gives the values of C expressions after some declarations."""
    folder = tmp_path_factory.mktemp("header")
    beside_library = Path(loading.load("cublasLt").path).parents[1] / "include"
    search = [beside_library, *map(pathfinder.find_nvidia_header_directory, ["cublas", "cudart"])]
    for name in ("cublasLt.h", "cublas_api.h", "library_types.h"):
        found = [Path(place, name) for place in search if place and Path(place, name).exists()]
        assert found, f"{name} is in none of {search}: install the cu12 or cu13 extra"
        (folder / name).write_bytes(found[0].read_bytes())
    for name, text in STAND_INS.items():
        (folder / name).write_text(f"#pragma once\n{text}")

    def run(declarations, expressions):
        prints = "".join(f'printf("%lld\\n", (long long)({text}));\n' for text in expressions)
        program = f"#include <stdio.h>\n{declarations}\nint main(void) {{\n{prints}}}\n"
        (folder / "main.c").write_text(program)
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, "-I.", "main.c", "-o", "main"], cwd=folder, check=True)
        output = subprocess.check_output([folder / "main"], text=True)
        return dict(zip(expressions, map(int, output.split()), strict=True))

    return run


def test_values_and_sizes(run_c):
    enumerators = re.findall(r"^ +(\w+) = -?\d+,$", SOURCE, re.MULTILINE)
    assert len(enumerators) == SOURCE.count(" = ")
    types = re.findall(r"(\w+_t|libraryPropertyType);$", SOURCE, re.MULTILINE)
    assert len(types) == SOURCE.count("typedef") - 2  # all but FuseltScalar and CublasApi
    expressions = enumerators + [f"{of}({name})" for name in types for of in ("sizeof", "_Alignof")]
    for field in ("algo", "workspaceSize", "state", "wavesCount"):
        expressions.append(f"offsetof(cublasLtMatmulHeuristicResult_t, {field})")
        expressions.append(f"sizeof(((cublasLtMatmulHeuristicResult_t*)0)->{field})")
    expressions = list(filter(is_in_library, expressions))
    assert run_c(SOURCE, expressions) == run_c("#include <cublasLt.h>", expressions)


def test_signatures(run_c):
    """Our table of functions, read with NVIDIA's types, has the types of NVIDIA's functions."""
    table = SOURCE[SOURCE.rindex("typedef struct {") : SOURCE.rindex("#endif")]
    table = ";".join(filter(is_in_library, table.split(";")))
    functions = re.findall(r"\(\*(\w+)\)", table)
    assert {"cublasLtMatmul", "cublasGemmStridedBatchedEx_64"} <= set(functions)
    matches = run_c(
        f"#include <cublasLt.h>\n{table}\n#define SAME(f) "
        "__builtin_types_compatible_p(__typeof__(&f), __typeof__(((CublasApi*)0)->f))",
        [f"SAME({name})" for name in functions],
    )
    assert [name for name, same in matches.items() if not same] == []


def test_python_enumerations(run_c):
    assert set(PREFIXES) == {kind for kind in vars(lt).values() if isinstance(kind, enum.EnumType)}
    ours = {
        IRREGULAR.get(name, prefix) + name: member.value
        for kind, prefix in PREFIXES.items()
        for name, member in kind.__members__.items()
        if is_in_library(prefix + name)
    }
    assert run_c("#include <cublasLt.h>", list(ours)) == ours


def test_the_headers_are_those_of_the_library(run_c):
    parts = ["CUBLAS_VER_MAJOR", "CUBLAS_VER_MINOR", "CUBLAS_VER_PATCH"]
    assert tuple(run_c("#include <cublasLt.h>", parts).values()) == lt.version()
