// A persistent product on Hopper's tensor cores, with the whole epilogue.
//
// One producer thread has TMA copy slices of `a` and `b` into a ring of stages in shared memory.
// Two consumer warpgroups multiply them with wgmma. Under PINGPONG they take alternate tiles, so
// that one's epilogue hides behind the other's product; otherwise each takes half of every tile.
// The two blocks of a cluster take tiles that lie one above the other, and share the loads of `b`.

#include "layout.cuh"
#include "pipeline.cuh"
#include "scheduler.cuh"
#include "tile_epilogue.cuh"
#include "wgmma.cuh"

// Start the copies for one stage. `k` is its first term.
__forceinline__ void load_stage(const Arguments& p, const Tile& tile, int k, u32 stage, u32 full) {
  if constexpr (A_IS_K_MAJOR) {
    load_box(stage, p.a, tile.at(k, tile.row), full);
  } else {
#pragma unroll
    for (int slab = 0; slab < TILE_M / SLAB; ++slab)
      load_box(stage + slab * SLAB_BYTES, p.a, tile.at(tile.row + slab * SLAB, k), full);
  }
  // `b` comes in halves, so that each block of a cluster can load one for both.
  auto b_row = [&](int row) {
    return tile.column + row % RESULT_N + row / RESULT_N * int(p.extent.columns);
  };
  for (int half = cluster_rank(); half < 2; half += cluster_size()) {
    if constexpr (B_IS_K_MAJOR) {
      int row = half * (BRANCHES == 2 ? int(p.extent.columns) : TILE_N / 2);
      load_box_for_cluster(stage + A_BYTES + half * B_BYTES / 2, p.b, tile.at(k, tile.column + row),
                           full);
    } else {
#pragma unroll
      for (int slab = 0; slab < TILE_N / SLAB; ++slab)
        load_box_for_cluster(stage + A_BYTES + slab * SLAB_BYTES + half * SLAB_BYTES / 2, p.b,
                             tile.at(b_row(slab * SLAB), k + half * TILE_K / 2), full);
    }
  }
}

__forceinline__ void produce(const Arguments& p, const Scheduler& scheduler, Tile tile) {
  Ring ring(0);
  wait_for_previous_kernel();
  for (int turn = 0; scheduler.has_turn(turn); tile = scheduler.tile(++turn)) {
    for (int k = 0; k < int(p.k); k += TILE_K, ring.advance()) {
      ring.wait_until_empty();
      ring.expect_bytes();
      load_stage(p, tile, k, ring.stage_address(), ring.full_barrier());
    }
  }
  // The other block signals this one's barriers, so this one must not leave before it has.
  if (cluster_size() > 1)
    for (int stage = 0; stage < STAGES; ++stage, ring.advance()) ring.wait_until_empty();
}

// Sum this warpgroup's part of one tile.
__forceinline__ void multiply(const Arguments& p, const Scheduler& scheduler, int turn,
                              int first_slab, Accumulators& sums) {
  int steps = (int(p.k) + TILE_K - 1) / TILE_K;
  Ring ring(u64(turn) * steps), previous = ring;
  if (PINGPONG && turn > 0) wait_for_turn(turn);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, previous = ring, ring.advance()) {
    ring.wait_until_full();
    u32 stage = ring.stage_address();
    start_stage_product(sums, stage + first_slab * SLAB_BYTES, stage + A_BYTES, step > 0);
    wait_for_products<1>();
    if (step > 0) previous.release();
  }
  if (PINGPONG && scheduler.has_turn(turn + 1)) pass_turn_to(turn + 1);
  wait_for_sums(sums);
  previous.release();
}

__forceinline__ void consume(const Arguments& p, const Scheduler& scheduler, Tile tile, int warp) {
  int warpgroup = warp / 4, first_slab = PINGPONG ? 0 : warpgroup * SLABS;
  Staging staging(warp);
  int turn = PINGPONG ? warpgroup : 0;
  wait_for_previous_kernel();
  for (; scheduler.has_turn(turn); tile = scheduler.tile(turn += PINGPONG ? 2 : 1)) {
    tile.row += first_slab * SLAB + warp % 4 * PATCH_ROWS;
    RowVectors vectors = prefetch_epilogue(p, tile);
    Accumulators sums;
    multiply(p, scheduler, turn, first_slab, sums);
    apply_tile_epilogue(p, tile, vectors, staging, sums);
  }
  staging.drain();
}

KERNEL(Arguments p, 1) {
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  if (warp == CONSUMER_WARPS && is_elected()) {
    prefetch_map(p.a);
    prefetch_map(p.b);
    Ring::initialize();
  }
  if (warp == 0 && is_elected()) prefetch_store_maps(p);
  Scheduler scheduler(p);
  // The divisions are slow, and the `asm` keeps them from being moved after the waits below.
  Tile first = scheduler.tile(PINGPONG && warp / 4 == 1);
  asm volatile("" : "+r"(first.row), "+r"(first.column));
  if (cluster_size() > 1) sync_cluster();
  else __syncthreads();

  if (warp >= CONSUMER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (warp == CONSUMER_WARPS && is_elected()) produce(p, scheduler, first);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    consume(p, scheduler, first, warp);
  }
}
