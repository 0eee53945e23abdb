"""Map a Linear over the row blocks of a Dask array, in worker processes, under our options."""

import dataclasses
from typing import Any

import _common as common
import dask.array as da
import numpy as np
from _common import xp
from distributed import Client, LocalCluster

import fuselt


def apply(block: Any, layer: fuselt.Linear, options: fuselt.Options) -> Any:
    """Run on a worker. Options belong to a thread or a process, so they are sent along."""
    with fuselt.options(**dataclasses.asdict(options)):
        assert fuselt.get_options().batch_invariant
        return layer(block)


def main() -> None:
    common.say_where()
    x, weight, bias = common.random_layer(3000, 256, 128, np.float32)
    layer = fuselt.Linear(xp.asarray(weight), xp.asarray(bias), activation="relu")
    on_host, on_device = np.empty((0, 0), np.float32), xp.empty((0, 0), np.float32)

    with (
        # For one worker on each GPU, use dask_cuda.LocalCUDACluster instead.
        LocalCluster(
            host="127.0.0.1",
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            dashboard_address=None,
        ) as cluster,
        Client(cluster),
        # On a GPU this makes the bits independent of how the rows are cut into blocks.
        fuselt.options(batch_invariant=True) as options,
    ):
        blocks = da.from_array(x, chunks=(700, -1)).map_blocks(xp.asarray, meta=on_device)
        chunks = (blocks.chunks[0], (layer.out_features,))
        results = blocks.map_blocks(apply, layer, options, chunks=chunks, meta=on_device)
        y = results.map_blocks(common.to_host, meta=on_host).compute()
        in_one_piece = common.to_host(layer(xp.asarray(x)))

    error = common.relative_error(y, np.maximum(common.exact_linear(x, weight, bias), 0))
    print(f"{blocks.npartitions} blocks on 2 workers gave {y.shape}: relative error {error:.1e}")
    assert error < 1e-5
    if common.ON_GPU:
        assert np.array_equal(y, in_one_piece)
        print("The bits are those of one call on all the rows.")


if __name__ == "__main__":
    main()
