"""The routes around cuBLAS's defects run, and are right, on a GPU that is said to have them."""

import numpy as np
import pytest

import fuselt
from fuselt._backends.cublas import defects
from fuselt._dispatch import fallback
from fuselt._runtime.device import current_target
from support import (
    assert_equal,
    assert_within,
    bfloat16,
    each,
    expect_linear,
    float16,
    gpu,
    layer,
    on,
    run_python,
)
from support.planning_gpu import warned
from support.quantized import E4M3, INT8, expect_quantized

pytestmark = pytest.mark.usefixtures("library_first")


@pytest.fixture
def pretend(device, monkeypatch):
    """A function that has the planner believe in one defect, whatever this GPU and cuBLAS are."""

    def believe(name):
        monkeypatch.setattr(defects.Defect, "affects", lambda defect, _: defect.name == name)
        monkeypatch.setattr(defects.Defect, "_warning", lambda defect, _: defect.name)
        monkeypatch.setattr(fallback, "_defects_warned_of", set())

    return believe


@each("size", [(200, 512, 128), (33, 2201, 35)])
@on("cublaslt", "gemm")
def test_int8_is_exact_without_the_library_s_int8(backend, pretend, size):
    pretend("int8-wrong")
    random, (m, k, n) = np.random.default_rng(0), size
    a, b = (random.integers(100, 128, shape, np.int8) for shape in ((m, k), (k, n)))
    with warned(RuntimeWarning) as texts:
        assert_equal(fuselt.matmul(*backend.put_all(a, b)), a.astype(int) @ b)
    assert texts == ["int8-wrong"]
    assert "multiplies int8 as float16" in str(
        fuselt.explain(fuselt.matmul, *backend.put_all(a, b))
    )


@pytest.mark.parametrize(("name", "defect"), [(INT8, "int8-wrong"), (E4M3, "illegal-access")])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@on("auto")
def test_a_quantised_layer_in_a_wider_type(backend, pretend, name, defect):
    gpu.require_capability(89, "FP8")
    pretend(defect)
    values = layer(200, 512, 136, bfloat16)
    x, weight = (fuselt.quantize(backend.put(each), name, per="row") for each in values[:2])
    arguments = (x, weight, backend.put(values[2]))
    y = fuselt.linear(*arguments, activation="relu")
    assert_within(y, expect_quantized(x, weight, values[2], activation="relu"))
    assert f"multiplies {name} as float16" in str(fuselt.explain(fuselt.linear, *arguments))


@each("size", [(2048, 1024, 2048), (64, 4096, 512)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@on("cublaslt", "gemm")
def test_half_types_without_algorithm_66(backend, pretend, size):
    pretend("tensor-memory")
    values = layer(*size, float16)
    arrays = backend.put_all(*values)
    y = fuselt.linear(*arrays, activation="relu")
    assert_within(y, expect_linear(*values, activation="relu"))
    plan = fuselt.explain(fuselt.linear, *arrays, activation="relu")
    if backend.name == "gemm":
        assert "multiplies float16 as float32" in str(plan)
    else:
        assert plan.algorithm.id != 66


@pytest.mark.gpu
@pytest.mark.slow
def test_nvidia_tf32_override_does_not_lower_float32():
    code = """
        import cupy, numpy as np, fuselt
        from support import relative_error
        a = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
        for backend in ("cublaslt", "gemm"):
            with fuselt.options(backend=backend):
                y = fuselt.matmul(cupy.asarray(a), cupy.asarray(a))
            assert relative_error(y, a.astype(float) @ a) < 1e-5, backend
    """
    run_python(code, NVIDIA_TF32_OVERRIDE=1)


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_an_mps_client_is_known_without_any_variable(monkeypatch):
    runtime, real = gpu.cupy.cuda.runtime, gpu.cupy.cuda.runtime.deviceGetAttribute
    if runtime.driverGetVersion() < 12030:
        pytest.skip("this driver does not say whether MPS is on")
    monkeypatch.delenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", raising=False)
    monkeypatch.setattr(runtime, "deviceGetAttribute", lambda name, i: name == 133 or real(name, i))
    assert current_target().is_mps_share
