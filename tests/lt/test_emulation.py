"""The emulation descriptor, and emulated products under the eager strategy."""

import sys

import numpy as np
import pytest

import fuselt
from fuselt import lt
from lt.matrices import DTYPES, Matrix, T
from support import gpu, normal, relative_error, widen
from support.gpu import cupy

FIXED_POINT = lt.ComputeType.COMPUTE_64F_EMULATED_FIXEDPOINT
BF16X9 = lt.ComputeType.COMPUTE_32F_EMULATED_16BFX9
M, N, K = 384, 256, 512
MOST_WORKSPACE = 1 << 30  # NVIDIA's bound for these sizes is under 400 MiB
ACCURATE = 1e-14  # a relative norm; NumPy's own float64 error is about 1e-15 at most
UNWRITTEN = -7
PREFERENCES = {
    "default": {},
    "as planned": {
        "reduction_scheme_mask": lt.ReductionScheme.COMPUTE_TYPE,
        **{f"min_alignment_{name}_bytes": 16 for name in "abcd"},
    },
}

needs_13_1 = pytest.mark.skipif(lt.version() < (13, 1), reason="needs cuBLAS 13.1")


def fixed_point(**attributes):
    return lt.MatmulDescriptor(FIXED_POINT, T.R_64F, **attributes)


@pytest.mark.skipif(lt.version() >= (13, 1), reason="needs a cuBLAS before 13.1")
def test_an_older_library_is_named():
    with pytest.raises(fuselt.UnsupportedError, match=r"install cuBLAS 13\.1 or later"):
        lt.EmulationDescriptor()


def test_a_matmul_descriptor_starts_with_none_on_any_library():
    descriptor = lt.MatmulDescriptor(68, 0, emulation_descriptor=None)
    assert descriptor.emulation_descriptor is None
    assert "emulation" not in repr(descriptor)


def test_an_address_is_not_taken_for_an_emulation_descriptor():
    with pytest.raises(TypeError, match="emulation_descriptor is 4096: pass an EmulationDescrip"):
        lt.MatmulDescriptor(68, 0, emulation_descriptor=4096)


@needs_13_1
def test_the_defaults_keep_accuracy_and_special_values():
    settings = lt.EmulationDescriptor()
    assert settings.strategy is lt.EmulationStrategy.DEFAULT
    assert settings.special_values_support is lt.SpecialValuesSupport.DEFAULT
    assert settings.fixedpoint_mantissa_control is lt.MantissaControl.DYNAMIC
    assert settings.fixedpoint_max_mantissa_bit_count == 0
    assert settings.fixedpoint_mantissa_bit_offset == 0


@needs_13_1
def test_a_matmul_descriptor_keeps_its_emulation_descriptor_alive_until_replaced():
    settings = lt.EmulationDescriptor(strategy=lt.EmulationStrategy.EAGER)
    references = sys.getrefcount(settings)
    descriptor = fixed_point(emulation_descriptor=settings)
    assert sys.getrefcount(settings) == references + 1
    assert descriptor.emulation_descriptor is settings
    assert "emulation_descriptor=EmulationDescriptor(strategy=EAGER" in repr(descriptor)
    descriptor.emulation_descriptor = None
    assert sys.getrefcount(settings) == references
    assert descriptor.emulation_descriptor is None


def operands(data_type=T.R_64F):
    return normal((M, K), DTYPES[data_type], 1), normal((K, N), DTYPES[data_type], 2)


class Product:
    """`a @ b` on the GPU, with the descriptor that a test gives it."""

    def __init__(self, handle, descriptor, a, b):
        self.handle, self.descriptor, data_type = handle, descriptor, descriptor.scale_type
        self.a, self.b = Matrix(a, data_type), Matrix(b, data_type)
        self.d = Matrix.blank((M, N), data_type)
        self.layouts = (self.a.layout, self.b.layout, self.d.layout, self.d.layout)

    def offers(self, **limits):
        preference = lt.MatmulPreference(max_workspace_bytes=MOST_WORKSPACE, **limits)
        return self.handle.heuristics(self.descriptor, *self.layouts, preference)

    def run(self, algorithm):
        """Return the result. The algorithm gets only the workspace that it asks for."""
        a, b, d = self.a, self.b, self.d
        workspace = cupy.empty(algorithm.workspace_bytes, np.uint8)
        self.handle.matmul(
            self.descriptor, 1, a.buffer, a.layout, b.buffer, b.layout, 0, d.buffer, d.layout,
            d.buffer, d.layout, algorithm, workspace=workspace,
        )  # fmt: skip
        return d.get()


@pytest.fixture
def eagerly(handle):
    """A function that makes an eager fixed-point `Product`, with the int32 for its bit count."""
    gpu.require_capability(80, "fixed-point emulation")

    def make(a, b, **settings):
        bits = cupy.asarray(np.full(1, UNWRITTEN, np.int32))
        emulation = lt.EmulationDescriptor(
            strategy=lt.EmulationStrategy.EAGER,
            fixedpoint_mantissa_bit_count_pointer=bits,
            **settings,
        )
        data_type = T.C_64F if np.iscomplexobj(a) else T.R_64F
        descriptor = lt.MatmulDescriptor(FIXED_POINT, data_type, emulation_descriptor=emulation)
        return Product(handle, descriptor, a, b), bits

    return make


def first_result(product):
    offers = product.offers()
    assert offers, f"no algorithm for {product.descriptor}"
    return product.run(offers[0])


@needs_13_1
@pytest.mark.gpu
@pytest.mark.parametrize("data_type", [T.R_64F, T.C_64F], ids=["float64", "complex128"])
def test_fixed_point_is_as_accurate_as_float64(eagerly, data_type):
    a, b = operands(data_type)
    product, bits = eagerly(a, b)
    assert relative_error(first_result(product), a @ b) < ACCURATE
    assert bits.get()[0] > 7, product.offers()  # the defect `emulation-few-bits` starts at 7


@needs_13_1
@pytest.mark.gpu
@pytest.mark.parametrize("preference", PREFERENCES)
def test_the_first_algorithm_says_that_it_emulates_and_what_workspace_it_needs(eagerly, preference):
    """The planner relies on each of these facts, so a failure shows all that was offered."""
    product, _ = eagerly(*operands())
    offers = product.offers(**PREFERENCES[preference])
    seen = [(each, each.floating_point_emulation_support) for each in offers]
    assert offers
    assert offers[0].floating_point_emulation_support, seen
    checked = product.handle.check(product.descriptor, *product.layouts, offers[0])
    assert checked.floating_point_emulation_support, (checked, seen)
    assert 0 < checked.workspace_bytes <= MOST_WORKSPACE, (checked, seen)


@needs_13_1
@pytest.mark.gpu
def test_a_fixed_number_of_bits_shows_in_the_error(eagerly):
    a, b = operands()
    product, _ = eagerly(
        a,
        b,
        fixedpoint_mantissa_control=lt.MantissaControl.FIXED,
        fixedpoint_max_mantissa_bit_count=31,
    )
    assert 100 * ACCURATE < relative_error(first_result(product), a @ b) < 1e-5


@needs_13_1
@pytest.mark.gpu
def test_data_too_wide_for_fixed_point_stays_accurate(eagerly):
    a, b = operands()
    scales = 2.0 ** np.resize([-200, 0, 200], K)  # these cancel exactly in every term
    product, _ = eagerly(a * scales, b / scales[:, None])
    assert relative_error(first_result(product), a @ b) < ACCURATE


@needs_13_1
@pytest.mark.gpu
def test_infinities_and_nan_reach_their_own_rows_only(eagerly):
    a, b = operands()
    expected = a @ b
    a[0, 3], a[1, 5] = np.inf, np.nan
    result = first_result(eagerly(a, b)[0])
    np.testing.assert_array_equal(result[0], np.inf * np.sign(b[3]))
    assert np.isnan(result[1]).all()
    assert relative_error(result[2:], expected[2:]) < ACCURATE


@pytest.mark.gpu
def test_a_native_algorithm_does_not_claim_to_emulate(handle):
    descriptor = lt.MatmulDescriptor(lt.ComputeType.COMPUTE_64F, T.R_64F)
    assert (
        Product(handle, descriptor, *operands()).offers()[0].floating_point_emulation_support
        is False
    )


@pytest.mark.skipif(lt.version() < (12, 9), reason="needs cuBLAS 12.9")
@pytest.mark.gpu
def test_bf16x9_is_accurate_and_emulates_only_on_its_own_gpus(handle):
    a, b = operands(T.R_32F)
    product = Product(handle, lt.MatmulDescriptor(BF16X9, T.R_32F), a, b)
    offers = product.offers()
    if gpu.capability() < 100:
        assert not any(each.floating_point_emulation_support for each in offers), offers
    for algorithm in offers[:1]:  # a GPU without it may offer native algorithms, or none
        assert relative_error(product.run(algorithm), widen(a) @ widen(b)) < 1e-5
