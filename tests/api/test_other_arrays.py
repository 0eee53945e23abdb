"""Arrays from JAX and Numba, and anything else with DLPack or `__cuda_array_interface__`."""

import numpy as np
import pytest

import fuselt
from support import (
    Arena,
    assert_equal,
    assert_within,
    bfloat16,
    blank,
    each,
    expect_linear,
    float16,
    float32,
    gpu,
    layer,
    on,
)
from support.gpu import cupy


class WithDLPack:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **arguments):
        return self._array.__dlpack__(**arguments)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class WithInterface:
    """An array that offers `__cuda_array_interface__` and nothing else."""

    def __init__(self, array, *, read_only=False):
        self._array = array
        interface = array.__cuda_array_interface__  # which names the current stream
        self.__cuda_array_interface__ = {**interface, "data": (array.data.ptr, read_only)}


@each("layout", ["c", "transposed", "stepped", "shifted_1"])
@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [(WithDLPack, float16), (WithDLPack, bfloat16), (WithInterface, float16)],
    ids=["dlpack-float16", "dlpack-bfloat16", "interface-float16"],
)
@on("auto")
def test_either_protocol_for_every_operand(backend, wrap, dtype, layout):
    x, weight, bias = layer(24, 40, 40, dtype)
    values = {"x": x, "weight": weight, "bias": bias, "residual": x, "out": blank(x.shape, dtype)}
    arena = Arena(backend, values, dict.fromkeys(values, layout))
    wrapped = {name: wrap(array) for name, array in arena.arrays.items()}
    assert fuselt.linear(**wrapped, activation="relu") is wrapped["out"]
    expected = expect_linear(x, weight, bias, activation="relu", residual=x)
    assert_within(arena.assert_unchanged(but=["out"])["out"], expected)


@on("auto")
def test_a_read_only_array_is_an_input_but_no_out(backend):
    values = layer(24, 40, 40, float16)
    x, weight, bias = backend.put_all(*values)
    assert_within(
        fuselt.linear(WithInterface(x, read_only=True), weight, bias), expect_linear(*values)
    )
    out = backend.blank((24, 40), float16)
    with pytest.raises(ValueError, match=r"\bout\b"):
        fuselt.linear(x, weight, bias, out=WithInterface(out, read_only=True))
    assert_equal(out, np.nan)


@on("auto")
def test_our_work_comes_after_that_on_the_stream_which_the_interface_names(backend):
    values = layer(24, 40, 40, float16)
    real, weight, bias = backend.put_all(*values)
    x, producer, consumer = backend.blank(real.shape, float16), gpu.new_stream(), gpu.new_stream()
    fuselt.linear(real, weight, bias)
    gpu.synchronize()
    with producer:
        gpu.delay()
        x.data.copy_from_device_async(real.data, real.nbytes)
        wrapped = WithInterface(x)
    with consumer:
        y = fuselt.linear(wrapped, weight, bias)
    gpu.synchronize()
    assert_within(y, expect_linear(*values))


@pytest.mark.slow
@pytest.mark.xdist_group("jax")
@each("dtype", [bfloat16, float32])
@on("auto")
def test_jax_arrays_are_inputs_but_never_written(backend, dtype):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    values = layer(24, 40, 40, dtype)
    x, weight, bias = (jax.device_put(array) for array in values)
    y = fuselt.linear(x, weight, bias, activation="relu")
    assert isinstance(y, cupy.ndarray)
    assert_within(y, expect_linear(*values, activation="relu"))

    out = jax.device_put(np.ones((24, 40), dtype))
    with pytest.raises(ValueError, match=r"\bout\b"):
        fuselt.linear(x, weight, bias, out=out)
    assert_equal(np.asarray(out), 1)


@pytest.mark.slow
@on("auto")
def test_numba_arrays_are_inputs_and_outputs(backend):
    cuda = pytest.importorskip("numba.cuda")
    if not cuda.is_available():
        pytest.skip("this Numba has no CUDA")
    values = layer(24, 40, 32, float32)
    x, weight, bias = (cuda.to_device(array) for array in values)
    y = fuselt.linear(x, weight, bias, activation="relu")
    assert isinstance(y, cupy.ndarray)
    assert_within(y, expect_linear(*values, activation="relu"))

    out = cuda.to_device(blank((24, 32), float32))
    assert fuselt.linear(x, weight, bias, out=out) is out
    gpu.synchronize()
    assert_within(out.copy_to_host(), expect_linear(*values))
