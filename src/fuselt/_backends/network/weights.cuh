// The weights and biases in shared memory. They are read from wherever the caller holds them.
//
// If all the weights fit, each block loads them once. Otherwise STREAMS is set: producer warps load
// them again for each pass over the layers, one chunk to each stage of a ring buffer.
//
// A weight is stored as wgmma's unswizzled core matrices, which ldmatrix can read too. Each is 8 of
// the weight's rows by 8 of K, in the order that the weight has in global memory. A group is all
// the core matrices of 8 rows, ordered by part (see fragments.cuh) and then along K. With a gated
// activation, the groups come from the weight's two halves in turn.

#include "async_copy.cuh"
#include "fragments.cuh"
#include "lane_tile.cuh"
#include "ring.cuh"

constexpr int PARTS = part_count<Source>, CORE_BYTES = 128;

template <class S>
constexpr int PART_BYTES = padded(S::K) / 8 * CORE_BYTES;
template <class S>
constexpr int GROUP_BYTES = PARTS * PART_BYTES<S>;
template <class S>
constexpr int GROUPS = S::BRANCHES * padded(S::N) / 8;

// Return how many of the output's columns the chunk that starts at `left` has.
template <class S>
constexpr int chunk_columns(int left) {
  return padded(S::N) - left < CHUNK / S::BRANCHES ? padded(S::N) - left : CHUNK / S::BRANCHES;
}

// Return where a layer starts among the padded columns of all the layers' products.
template <class S>
__forceinline__ int column_offset(int layer) {
  return S::FIRST_COLUMN + (layer - S::FIRST) * 8 * GROUPS<S>;
}

template <class S>
__forceinline__ float* biases_of(int layer) {
  return reinterpret_cast<float*>(shared_memory + BIASES_OFFSET) + column_offset<S>(layer);
}

template <class S>
__forceinline__ int resident_offset(int layer) {
  return S::FIRST_BYTE + (layer - S::FIRST) * GROUPS<S> * GROUP_BYTES<S>;
}

// Call `visit(S{}, layer)` for each layer in turn.
template <int I = 0, class Visit>
__forceinline__ void for_each_layer(Visit visit) {
  using S = Segment<I>;
#pragma unroll 1
  for (int layer = S::FIRST; layer < S::FIRST + S::COUNT; ++layer) visit(S{}, layer);
  if constexpr (!S::IS_LAST) for_each_layer<I + 1>(visit);
}

// Copy COUNT groups from group `first` on to `to`, as one of LOADERS threads. Each item is one line
// of a core matrix. The matrix is the weight's transpose unless S::IS_K_MAJOR, so that a line is
// always part of one of its rows.
template <class S, int COUNT, int LOADERS>
__forceinline__ void load_groups(const Matrix& matrix, int first, char* to, int thread) {
  using Weight = typename S::Weight;
  constexpr int DEPTH = padded(S::K) / 8, ITEMS = COUNT * DEPTH * 8;
  constexpr bool IS_ASYNC = S::IS_ALIGNED && same<Weight, Source> && PARTS == 1;
  constexpr int TURNS = (ITEMS + LOADERS - 1) / LOADERS, MOST = IS_ASYNC || S::IS_ALIGNED ? 4 : 2;
  constexpr int BATCH = TURNS < MOST ? TURNS : MOST;  // the items that a thread has in flight
#pragma unroll 1
  for (int start = thread; start < ITEMS; start += BATCH * LOADERS) {
    Vector<Weight, 8> lines[BATCH] = {};
    char* places[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      u32 item = start + i * LOADERS, line = item % 8, core = item / 8;
      u32 group = S::IS_K_MAJOR ? core / DEPTH : core % COUNT;
      u32 k = (S::IS_K_MAJOR ? core % DEPTH : core / COUNT) * 8;
      u32 half = (first + group) % S::BRANCHES * S::N, n = (first + group) / S::BRANCHES * 8;
      (S::IS_K_MAJOR ? n : k) += line;
      places[i] = to + group * GROUP_BYTES<S> + k / 8 * CORE_BYTES + line * 16;
      if (item >= ITEMS) continue;
      Row row = Rows::row(S::IS_K_MAJOR ? half + n : k);
      int column = S::IS_K_MAJOR ? k : half + n, stop = S::IS_K_MAJOR ? S::K : half + S::N;
      bool exists = n < S::N && k < S::K;
      if constexpr (IS_ASYNC)
        copy_async<16>(places[i], row_start(matrix, row) + 2 * column, exists);
      else if (exists)
        lines[i] = PendingLoad<Weight, 8, S::IS_ALIGNED>(matrix, row, column, stop).values();
    }
#pragma unroll
    for (int i = 0; i < BATCH && !IS_ASYNC; ++i) {
      if (start + i * LOADERS >= ITEMS) continue;
      auto values = convert_all<Source>(lines[i]);
      Vector<u32, PARTS> pairs[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) pairs[w] = pair_in_parts(values.at[2 * w], values.at[2 * w + 1]);
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        *reinterpret_cast<uint4*>(places[i] + part * PART_BYTES<S>) = {
            pairs[0].at[part], pairs[1].at[part], pairs[2].at[part], pairs[3].at[part]};
    }
  }
}

// Wait until all but the latest PENDING groups of this thread's copies can be multiplied.
template <int PENDING>
__forceinline__ void finish_loads() {
  wait_for_copies<PENDING>();
  if constexpr (USES_WGMMA) fence_for_tma();
}

// Load the biases, and the weights too unless they are streamed. The whole block must call this.
__forceinline__ void prepare_weights(const Arguments& p) {
  if (STREAMS && threadIdx.x == 0) Ring::initialize(CONSUMER_WARPS, THREADS / 32 - CONSUMER_WARPS);
  if constexpr (!STREAMS)
    for_each_layer([&](auto segment, int layer) {
      using S = decltype(segment);
      char* to = shared_memory + resident_offset<S>(layer);
      load_groups<S, GROUPS<S>, THREADS>(p.weights[layer], 0, to, threadIdx.x);
    });
  commit_copies();
  // Each warp takes another layer's bias, so that their latencies overlap.
  for_each_layer([&](auto segment, int layer) {
    using S = decltype(segment);
    if (layer % (THREADS / 32) != threadIdx.x / 32) return;
#pragma unroll
    for (int turn = 0; turn < (8 * GROUPS<S> + 31) / 32; ++turn) {
      int place = 32 * turn + lane(), group = place / 8, n = group / S::BRANCHES * 8 + place % 8;
      typename S::Bias bias = {};
      if (n < S::N && p.biases[layer].data)
        bias = element<typename S::Bias>(p.biases[layer], Rows::row(0),
                                         group % S::BRANCHES * S::N + n);
      if (group < GROUPS<S>) biases_of<S>(layer)[place] = widen(convert<typename S::Result>(bias));
    }
  });
  finish_loads<0>();
  __syncthreads();
}

// The producers' loop. They announce each stage only after they have started to load the next.
__forceinline__ void stream_weights(const Arguments& p, i64 passes) {
  constexpr int LOADERS = STREAMS ? THREADS - 32 * CONSUMER_WARPS : 32;
  int thread = threadIdx.x - 32 * CONSUMER_WARPS;
  Ring ring(0), previous = ring;
  bool has_previous = false;
  auto announce = [&] {
    __syncwarp();
    if (has_previous) previous.mark_full();
  };
#pragma unroll 1
  for (; passes > 0; --passes)
    for_each_layer([&](auto segment, int layer) {
      using S = decltype(segment);
      constexpr int WHOLE = CHUNK / 8, REST = GROUPS<S> % WHOLE;
#pragma unroll 1
      for (int first = 0; first < GROUPS<S>; first += WHOLE) {
        ring.wait_until_empty();
        char* to = shared_memory + ring.stage_offset();
        if (first + WHOLE <= GROUPS<S>)
          load_groups<S, WHOLE, LOADERS>(p.weights[layer], first, to, thread);
        else if constexpr (REST > 0)
          load_groups<S, REST, LOADERS>(p.weights[layer], first, to, thread);
        commit_copies();
        finish_loads<1>();
        announce();
        previous = ring, has_previous = true, ring.advance();
      }
    });
  finish_loads<0>();
  announce();
}

// A consumer warp's access to the chunks, which it must take in order.
class Weights {
  Ring ring{0};

 public:
  // Return the shared address of the chunk that starts at the output's column `left`.
  template <class S>
  __forceinline__ u32 acquire(int layer, int left) const {
    if constexpr (STREAMS) ring.wait_until_full();
    int offset = resident_offset<S>(layer) + left / 8 * S::BRANCHES * GROUP_BYTES<S>;
    return STREAMS ? ring.stage_address() : shared_address(offset);
  }

  __forceinline__ void release() {
    if constexpr (STREAMS) __syncwarp(), ring.release(), ring.advance();
  }

  __forceinline__ void skip_pass() {
#pragma unroll 1
    for (int chunk = 0; chunk < PASS_CHUNKS; ++chunk) ring.wait_until_full(), release();
  }
};
