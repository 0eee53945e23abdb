"""The blocks of the quantised kernels compile well with the most rows that they may take."""

import pytest

from fuselt._backends.quantized import QuantizedConfig, gemv, wgmma, wgmma_tiling
from fuselt._dtypes import E4M3, INT4, INT8
from support import bfloat16
from support.compiling import complaints, log_of
from support.planning import plan_quantized

GROUPS, ALONE = {"block": (1, 128), "weight_only": True}, {"weight_only": True}
TALLEST = {
    (blocks, across * shares): rows
    for table in (wgmma_tiling.FEW_ROWS_SHAPES, wgmma_tiling.NARROW_LAYER_SHAPES)
    for rows, shapes in table.items()
    for across, shares, blocks in shapes
}


@pytest.mark.parametrize(
    ("blocks", "warpgroups", "rows", "format", "keywords"),
    [
        *((*shape, rows, INT4, GROUPS) for shape, rows in TALLEST.items()),
        *((*shape, rows, INT8, ALONE) for shape, rows in TALLEST.items()),
        (1, 2, 128, E4M3, {}),
        (1, 4, 16, E4M3, {"on_the_fly": True}),
        (2, 2, 8, INT8, {"on_the_fly": True}),
    ],
)
def test_no_spills_and_no_serialised_wgmma(monkeypatch, blocks, warpgroups, rows, format, keywords):
    def longest_slice(context, problem):
        wanted = (blocks, 128 * warpgroups, rows)
        tilings = wgmma_tiling.tilings(context.target, problem)
        able = (t for t in tilings if (t.blocks, t.tile.workers, t.tile.rows) == wanted)
        return [max(able, key=lambda tiling: (tiling.tile.split_length, tiling.stage_k))]

    monkeypatch.setattr(wgmma, "tilings_for", longest_slice)
    keywords = keywords | {"choose": {"quantized": QuantizedConfig("wgmma")}}
    monkeypatch.setattr(gemv, "tilings_for", lambda *_: ())
    (step,) = plan_quantized(
        rows, 5120, 3072, format, dtype=bfloat16, activation="gelu", **keywords
    ).steps
    log = log_of(step.kernel)
    assert complaints(log) == []
    # With fewer at the start, `setmaxnreg` would wait for ever.
    assert f"Used {65536 // blocks // step.shape.block[0] // 8 * 8} registers" in log


@pytest.mark.parametrize("rows", [1, 16, 32])
def test_the_gemv_does_not_spill_on_groups_of_16(rows):
    (step,) = plan_quantized(rows, 4096, 14336, INT4, block=(1, 16), weight_only=True).steps
    assert (step.kernel.name, complaints(log_of(step.kernel))) == ("quantized_gemv", [])


@pytest.mark.parametrize(
    ("format", "keywords"),
    [
        *((INT4, {"block": (1, group), "weight_only": True}) for group in (32, 64, 128)),
        (INT8, GROUPS),
        pytest.param(
            E4M3,
            {"block": (128, 128)},
            marks=pytest.mark.xfail(reason="some spill 8 bytes under CUDA 13", strict=False),
        ),
    ],
)
def test_the_gemv_s_tallest_tiles_do_not_spill_on_larger_groups(monkeypatch, format, keywords):
    offered, chosen = gemv.tilings_for, {}

    def one_of_each_kind(context, problem):
        for each in offered(context, problem):
            chosen[each.tiles, each.row_bytes, each.streams_input, each.tile.workers] = each
        return chosen.values()

    monkeypatch.setattr(wgmma, "tilings_for", lambda *_: ())
    monkeypatch.setattr(gemv, "tilings_for", one_of_each_kind)
    plan_quantized(32, 4096, 14336, format, **keywords)
    assert chosen
    for tiling in [*chosen.values()]:
        choice = {"quantized": QuantizedConfig("gemv", str(tiling))}
        (step,) = plan_quantized(32, 4096, 14336, format, choose=choice, **keywords).steps
        assert (step.kernel.name, complaints(log_of(step.kernel))) == ("quantized_gemv", []), tiling
