// A panel is one operand's tile in one pipeline stage of tiled.cu or sweep.cu. This file has the
// panel's layout in shared memory, and the copy that fills it from global memory.

#include "async_copy.cuh"
#include "matrix.cuh"

// A panel holds ROWS rows by TILE_K elements of K, in the same order as in global memory.
// `lines[i]` holds row i if IS_K_MAJOR, and otherwise the elements at k = i of all the rows. PITCH
// includes padding that avoids bank conflicts. In this file, `term` is an index along K.
template <int ROWS, bool IS_K_MAJOR, int PITCH>
struct SharedPanel {
  static constexpr bool K_MAJOR = IS_K_MAJOR;
  alignas(16) Source lines[K_MAJOR ? ROWS : TILE_K][PITCH];

  __forceinline__ Source& at(int row, int term) {
    return K_MAJOR ? lines[row][term] : lines[term][row];
  }
};

using PanelA = SharedPanel<TILE_M, A_K_MAJOR, A_PITCH>;
using PanelB = SharedPanel<TILE_N, B_K_MAJOR, B_PITCH>;

// This does one thread's share of copying an operand's panels, one after another along K. The block
// copies AT_ONCE lines at a time, and each thread a chunk of WIDTH elements of one line. A panel
// consists of RUNS runs of RUN_ROWS consecutive rows. RUNS is 2 for `b` under a gated activation,
// with one run from each half of N, and 1 otherwise.
template <class Panel, int RUNS, int RUN_ROWS, int WIDTH>
struct Copier {
  static constexpr bool K_MAJOR = Panel::K_MAJOR, IS_ASYNC = WIDTH * sizeof(Source) >= 4;
  static constexpr int LINES = K_MAJOR ? RUN_ROWS : TILE_K;
  static constexpr int CHUNKS = (K_MAJOR ? TILE_K : RUN_ROWS) / WIDTH, AT_ONCE = THREADS / CHUNKS;
  static constexpr int TURNS = (LINES + AT_ONCE - 1) / AT_ONCE;

  const Matrix& matrix;
  const char* from;
  int row, term;          // where the thread's first chunk is
  int rows_left, k_left;  // these count from that chunk to the matrix's edge
  // Chunks under 4 bytes cannot use cp.async, so they wait in these registers.
  Source held[IS_ASYNC ? 1 : RUNS][IS_ASYNC ? 1 : TURNS];

  // The tile starts at row `top` of `source`, and `rows` rows of each run are in bounds. The first
  // panel starts at `first_k`.
  __forceinline__ Copier(const Matrix& source, const Row& top, int rows, int k, int first_k = 0)
      : matrix(source) {
    int line = threadIdx.x / CHUNKS, first = threadIdx.x % CHUNKS * WIDTH;
    row = K_MAJOR ? line : first, term = K_MAJOR ? first : line;
    rows_left = rows - row, k_left = k - first_k - term;
    from = row_start(matrix, top.moved_to(top.index + row));
    from += (first_k + term) * matrix.column_stride;
  }

  template <class Visit>
  __forceinline__ void for_each_chunk(Panel& panel, Visit visit) {
    if (LINES < AT_ONCE && (K_MAJOR ? row : term) >= LINES) return;
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        int down = run * RUN_ROWS + K_MAJOR * turn * AT_ONCE, along = !K_MAJOR * turn * AT_ONCE;
        visit(run, turn, panel.at(row + down, term + along));
      }
  }

  // Start copying the next panel. The runs start `gap` rows apart in the matrix.
  __forceinline__ void start(Panel& panel, i64 gap) {
    i64 pitch = K_MAJOR ? matrix.row_stride : matrix.column_stride;
    int lines = (K_MAJOR ? k_left : rows_left) <= 0 ? 0 : K_MAJOR ? rows_left : k_left;
    for_each_chunk(panel, [&](int run, int turn, Source& place) {
      const char* chunk = from + run * gap * matrix.row_stride + turn * AT_ONCE * pitch;
      bool exists = turn * AT_ONCE < lines;
      if constexpr (IS_ASYNC) copy_async<WIDTH * sizeof(Source)>(&place, chunk, exists);
      else held[run][turn] = exists ? *reinterpret_cast<const Source*>(chunk) : Source{};
    });
    from += TILE_K * (K_MAJOR && WIDTH > 1 ? sizeof(Source) : matrix.column_stride);
    k_left -= TILE_K;
  }

  // Store the chunks that `start` had to load into registers.
  __forceinline__ void finish(Panel& panel) {
    if constexpr (!IS_ASYNC)
      for_each_chunk(panel, [&](int run, int turn, Source& place) { place = held[run][turn]; });
  }
};
