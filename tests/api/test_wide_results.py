"""Large results with an odd width, which are written in place by classes of rows."""

import numpy as np
import pytest

import fuselt
from support import bfloat16, each, fetch, float16, gpu, integers, on

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_hopper_or_direct")]

DEPTH = 392


@each("case", [(30523, float16, "relu"), (30522, bfloat16, None), (30524, float16, None)])
@on("auto", "cublaslt")
def test_every_element_is_right_at_each_row_count_of_a_bucket(backend, case):
    gpu.require_hopper("where the copy back costs most")
    columns, dtype, activation = case
    # 11 rows that repeat: 11 is prime to every class's period, and the reference stays small.
    block = np.sign(integers((11, DEPTH), dtype, 1))
    weight, bias = np.sign(integers((columns, DEPTH), dtype, 2)), integers((columns,), dtype, 3)
    sums = block.astype(np.float32) @ weight.astype(np.float32).T + bias.astype(np.float32)
    expected = (np.maximum(sums, 0) if activation else sums).astype(dtype)
    x, parameters = backend.put(np.tile(block, (210, 1))), backend.put_all(weight, bias)

    for rows in (2304, 2051):
        guarded = backend.blank((rows + 16, columns), dtype)
        out = guarded[8:-8]
        call = (x[:rows], *parameters)
        plan = fuselt.explain(fuselt.linear, *call, activation=activation, out=out)
        assert "runs one GEMM for each row alignment" in str(plan)
        assert plan.scratch_bytes < out.nbytes / 10
        fuselt.linear(*call, activation=activation, out=out)
        result = fetch(guarded)
        for first, row in enumerate(expected + dtype.type(0)):  # + 0 makes -0 into 0
            assert (result[8 + first : -8 : 11].view(np.uint16) == row.view(np.uint16)).all()
        assert np.isnan(result[:8]).all()
        assert np.isnan(result[-8:]).all()
