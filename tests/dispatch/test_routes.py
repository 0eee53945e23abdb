"""Plans that only tuning chooses, or that depend on the GPU's size, give the right result too."""

import fuselt
from support import bfloat16, check_linear, each, float16, float32, float64, layer, normal, on
from support.planning import PADDED, SKINNY


@each(
    "case",
    [
        (float16, 13, 264, 1040, "swiglu"),
        (bfloat16, 1030, 133, 15, None),
        (float16, 2, 1288, 5200, "relu"),
        (float16, 2, 648, 34001, None),
        (float16, 70000, 72, 3, None),
        (float32, 7, 133, 70, "silu"),
        (float64, 3, 264, 50, "geglu"),
        (float64, 300, 133, 5, None),
        (float16, 301, 63, 300, "gelu"),
        (bfloat16, 301, 32, 555, None),
        (float32, 301, 8, 1030, "relu"),
        (float64, 301, 7, 33, None),
        (float16, 301, 6, 2051, None),
    ],
)
@on("auto")
def test_every_skinny_variant(backend, follow, case):
    dtype, m, k, n, activation = case
    follow(SKINNY)
    values = layer(m, k, n, dtype)
    plan = fuselt.explain(fuselt.linear, *backend.put_all(*values), activation=activation)
    assert (plan.backend, plan.fused) == ("skinny", True)
    residual = normal((m, 1), dtype, 4)
    check_linear(backend, *values, activation=activation, residual=residual, layouts={"out": "c"})
    check_linear(backend, *values, activation=activation, out_dtype=float32)


@each("size", [(33, 67, 35), (1, 9, 1), (130, 64, 31)])
@each("dtype", [float16, float32, float64])
@on("auto")
def test_small_problems_can_be_padded(backend, follow, dtype, size):
    follow(PADDED)
    values = layer(*size, dtype)
    assert fuselt.explain(fuselt.linear, *backend.put_all(*values)).scratch_bytes > 0
    check_linear(backend, *values, activation="relu", layouts={"out": "c"})
