"""The generated struct has each argument at the offset where a launch puts it."""

import dataclasses

import pytest

import fuselt
from fuselt._jit.arguments import Extent, Matrix, TensorMap, c_type
from fuselt._jit.compiler import compile_kernel
from fuselt._jit.kernel import Kernel
from fuselt._problem.sizes import Dynamic
from fuselt._problem.variables import Address, Double, Scalar
from fuselt._problem.views import View
from kernels.layout import compile_expecting, layout_of
from support import each, float16

HOPPER = (9, 0)
ROWS = Dynamic(("rows",), 64)
VIEW = View("x", float16, (ROWS, 32), (64, 2))
BATCH = View("y", float16, (2, 3, 8, 32), (1536, 512, 64, 2))
MAP = TensorMap.of(VIEW, (8, 32))

# The arguments, some of their offsets, and their size.
CASES = {
    "each kind of word": (
        {"n": 1, "rows": ROWS, "half": 0.5, "slope": Double("slope"), "data": Address("x")},
        {"n": 0, "rows": 8, "half": 16, "slope": 24, "data": 32},
        40,
    ),
    "structs and arrays": (
        {
            "extent": Extent.of(BATCH.shape),
            "epilogue": {"out": Matrix.of(BATCH), "alpha": Scalar(Double("alpha"))},
            "factors": (Scalar(1.0), Scalar(2.0)),
        },
        {"extent.batch_shape[1]": 32, "epilogue.alpha.imag": 104, "factors[1].real": 128},
        144,
    ),
    "only a tensor map": ({"x": MAP}, {"x": 0}, 128),
    "tensor maps among words": (
        {"k": 1, "x": MAP, "out": Matrix.of(VIEW), "y": TensorMap.of(BATCH, (1, 1, 8, 32)), "n": 2},
        {"x": 0, "y": 128, "k": 256, "out.data": 264, "n": 312},
        320,
    ),
    "an array of tensor maps": ({"k": 1, "maps": (MAP, MAP)}, {"maps[1]": 128, "k": 256}, 320),
    "a tensor map and one word": ({"k": 1, "x": MAP}, {"x": 0, "k": 128}, 192),
}


@pytest.fixture
def kernel_of(tmp_path):
    file = tmp_path / "empty.cu"
    file.write_text("KERNEL(Arguments p) {}\n")
    constants = (("THREADS", 32), ("TRIGGERS_PDL", False))
    return lambda arguments: Kernel(file, constants, c_type(arguments))


@each("case", CASES)
def test_the_struct_matches_the_flattened_arguments(kernel_of, case):
    arguments, some_offsets, expected_size = CASES[case]
    offsets, size = layout_of(arguments)
    assert ({path: offsets[path] for path in some_offsets}, size) == (some_offsets, expected_size)
    assert compile_expecting(kernel_of(arguments), offsets, size, HOPPER).startswith(b"\x7fELF")


@pytest.mark.parametrize(("offsets", "size"), [({"x": 0, "k": 128}, 136), ({"k": 0, "x": 8}, 192)])
def test_a_wrong_size_or_offset_would_be_noticed(kernel_of, offsets, size):
    with pytest.raises(fuselt.UnsupportedError, match="static assertion"):
        compile_expecting(kernel_of({"k": 1, "x": MAP}), offsets, size, HOPPER)


def test_a_tensor_map_inside_a_struct_is_refused():
    with pytest.raises(TypeError, match="epilogue holds a tensor map"):
        c_type({"epilogue": {"out": MAP}})


def test_a_compile_error_names_the_line_of_the_file(kernel_of, tmp_path):
    kernel = dataclasses.replace(kernel_of({"k": 1}), file=tmp_path / "typo.cu")
    (tmp_path / "own.cuh").write_text("\n" * 20)
    kernel.file.write_text('#include "own.cuh"\n\nKERNEL(Arguments p) { p.kk; }\n')
    with pytest.raises(fuselt.UnsupportedError, match=r"typo.cu\(3\): error"):
        compile_kernel(kernel, HOPPER)
