"""What network.cu does, counted for the busiest SM."""

from fuselt._backends.network.shape import Shape
from fuselt._dtypes import FLOAT16
from fuselt._plan.kernels import all_aligned
from fuselt._plan.target import Target
from fuselt._plan.work import (
    MMA_SYNC_RATE,
    Reuse,
    Traffic,
    Work,
    activation_instructions,
    type_label,
)
from fuselt._problem.network import Network, is_stored
from fuselt._problem.sizes import ceil_div, upper

# On a GPU with no calibration, assume this share of mma.sync's rate. The gain is saved traffic, and
# Hopper reaches twice this.
_WORST_EFFICIENCY = 0.4


def work_of(target: Target, sm_count: int, network: Network, shape: Shape) -> Work:
    """Count what the kernel does on that many SMs."""
    problems, form = [layer.problem for layer in network.layers], shape.form
    rows, products = upper(problems[0].m), 1 if shape.parts == 1 else 6
    block_rows = (
        ceil_div(ceil_div(rows, form.group_rows), shape.blocks(rows, sm_count)) * form.group_rows
    )
    passes = ceil_div(block_rows, shape.consumer_warps * form.warp_rows)
    rate = target.products_per_clock(FLOAT16)
    weights = sum(layer.columns * layer.k for layer in shape.layers)
    loads = weights * (passes if shape.stages else 1)
    lines = (each.b.transposed() if each.b.prefers_column_major else each.b for each in problems)
    is_direct = shape.parts == 1 and all_aligned([*lines][1:], 8)
    arrays = [problems[0].a]
    arrays += (v for each in problems for _, v in each.epilogue.arrays() if is_stored(v))
    unaligned = sum(view.max_bytes for view in arrays if not all_aligned([view], 1))
    pairs = [*zip(problems, shape.layers, strict=True)]
    of_a_row = {
        "tensor": weights * products / rate,
        "elements": sum(layer.columns for layer in shape.layers),
        "activation": sum(
            layer.n * activation_instructions(each.epilogue, each.out.dtype)
            for each, layer in pairs
        ),
        "moved": sum(view.max_bytes for view in arrays) / rows,
        "moved unaligned": unaligned / rows,
        "summed": shape.sums_columns * shape.first_columns[-1],
    }
    tensor = {
        "tensor": block_rows * of_a_row["tensor"],
        "shared loads": block_rows * weights / form.warp_rows,
    }
    issue = {f"issued {name}": block_rows * count for name, count in of_a_row.items()}
    latency = {f"own {name}": passes * form.warp_rows * count for name, count in of_a_row.items()}
    latency |= {"passes": passes, "chunks": passes * shape.chunks}
    streaming = {
        "streamed": loads * (shape.stages > 0),
        "streamed through registers": loads * (shape.stages > 0) * (not is_direct),
    }
    serial = {
        "launch": 1,
        "layers": len(problems),
        "loaded": loads * (not shape.stages),
        "loaded through registers": loads * (not shape.stages) * (not is_direct),
    }
    real = sum(rows * upper(each.n) * upper(each.k) for each in problems) * products
    return Work(
        f"network {type_label(shape.dtype)} on {form.instruction}",
        serial,
        (tensor, issue, latency, streaming),
        Traffic.of(
            target, sum(view.max_bytes for view in (*arrays, *(each.b for each in problems)))
        ),
        real / rate / target.sm_count,
        is_ours=True,
        worst_efficiency=_WORST_EFFICIENCY * min(1, MMA_SYNC_RATE / rate),
        reuse=Reuse.STEADY,
    )
