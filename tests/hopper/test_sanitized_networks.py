"""Each path through the network kernel once, on small arrays with nothing to spare round them.

Run these under compute-sanitizer, like those of test_sanitized.py.
"""

import pytest

import fuselt
from support import assert_within, bfloat16, each, float32, gpu
from support.network_routes import FUSED, on_a_few_sms, over
from support.networks import ODD, assert_gradients, expect_mlp_vjp, network

pytestmark = pytest.mark.gpu


@each("streams", [False, True])
@each("dtype", [bfloat16, float32])
@over(*FUSED)
def test_a_network_stays_inside_its_arrays(route, dtype, streams):
    case, put = (
        network(777, route.streamed_widths(dtype) if streams else ODD, dtype),
        gpu.cupy.asarray,
    )
    expected_y, expected = expect_mlp_vjp(case)
    with gpu.cupy.cuda.using_allocator(None), on_a_few_sms(route):
        operands = put(case.x), [*map(put, case.weights)], [*map(put, case.biases)]
        with route.taken():
            alone = fuselt.mlp(*operands, activation="relu")
        with route.taken():
            y, backward = fuselt.mlp_vjp(*operands, activation="relu")
        with route.taken():
            gradients = backward(put(case.dy))
    assert_within(alone, expected_y)
    assert_within(y, expected_y)
    assert_gradients(gradients, expected)
