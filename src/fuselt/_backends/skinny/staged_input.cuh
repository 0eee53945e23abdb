// `x` on its way to shared memory, where it lies as the lanes will read it.
//
// It is stored as `Input`, and multiplied as `InputCode`; where those differ it is quantised here.
// Codes have a scale for each INPUT_BLOCK_WIDTH terms, or if that is 0 for each row. A float32 `x`
// is cut in three bfloat16 parts, which add up to it exactly.

#include "codes.cuh"
#include "quantized_tile.cuh"
// After it, since this makes its units.
#include "decoding.cuh"

constexpr bool HAS_INPUT_CODES = sizeof(InputCode) == 1, QUANTIZES = !same<Input, InputCode>;
constexpr int PARTS = same<InputCode, float> ? 3 : 1;

struct StagedInput {
  // The padding spreads the stores over the banks.
  uint4 units[PARTS][STEPS * UNITS][4 * ROWS + (UNITS == 4 ? 2 : 4)];
  float scales[STEPS][ROWS];
};

__shared__ Divisor row_divisors[ROWS];

template <int N>
using InputLoad = PendingLoad<Input, N, INPUT_ALIGNED>;

template <int N>
__forceinline__ InputLoad<N> load_input(const Arguments& p, const Tile& tile, int row, int k) {
  if (IS_BATCHED || !INPUT_ALIGNED) return {p.x, tile.row(row), k, tile.end};
  InputLoad<N> load;
  load.load_words(p.x.data + ((tile.top + row) * int(p.x.row_stride) + k * int(sizeof(Input))));
  return load;
}

template <class T, int N>
__forceinline__ unsigned largest_in(const Vector<T, N>& values) {
  unsigned largest = 0;
  if constexpr (is_half<T>) {
#pragma unroll
    for (unsigned pair : bit_cast<Vector<unsigned, N / 2>>(values).at)
      largest = __vmaxu2(largest, pair & 0x7fff7fff);
    return magnitude(widen(T{(unsigned short)max(largest & 0xffff, largest >> 16)}));
  } else {
#pragma unroll
    for (T value : values.at) largest = max(largest, magnitude(convert<float>(value)));
    return largest;
  }
}

// Each block finds the largest magnitudes in its slice, and then reads the others'.
__forceinline__ void find_row_scales(const Arguments& p, const Tile& tile) {
  constexpr int WIDTH = 16 / sizeof(Input), LOADS = 8, WARPS = THREADS / 32;
  __shared__ unsigned maxima[ROWS];
  if (threadIdx.x < ROWS) maxima[threadIdx.x] = 0;
  __syncthreads();
  int shift = 32 - __clz(min(tile.rows, WARPS) - 1);  // the warps that are left over share a row
  int warp = threadIdx.x / 32, gap = THREADS * WIDTH >> shift;
  int first = tile.first_term + ((warp >> shift) * 32 + threadIdx.x % 32) * WIDTH;
  for (int row = warp & (1 << shift) - 1; row < tile.rows; row += WARPS) {
    unsigned largest = 0;
    for (int k = first; k < tile.end; k += LOADS * gap) {
      InputLoad<WIDTH> loads[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i)
        if (k + i * gap < tile.end) loads[i] = load_input<WIDTH>(p, tile, row, k + i * gap);
#pragma unroll
      for (int i = 0; i < LOADS; ++i)
        if (k + i * gap < tile.end) largest = max(largest, largest_in(loads[i].values()));
    }
    largest = __reduce_max_sync(~0u, largest);
    if (threadIdx.x % 32 == 0) atomicMax(&maxima[p.x_per_row ? row : 0], largest);
  }
  sync_slices();
  if (threadIdx.x < ROWS) {
    unsigned largest = 0;
#pragma unroll 4
    for (int slice = 0; slice < gridDim.x; ++slice)
      largest = max(largest, of_slice(maxima[p.x_per_row ? threadIdx.x : 0], slice));
    row_divisors[threadIdx.x] = Divisor::of(scale_for<InputCode>(largest));
  }
  __syncthreads();
}

// A thread's vectors of one chunk.
class InputLoader {
  static constexpr int WIDTH = sizeof(Input) == 1 ? 16 : UNIT_TERMS, ACROSS = CHUNK / WIDTH;
  static constexpr int VECTORS = (ROWS * ACROSS + THREADS - 1) / THREADS;
  static constexpr bool QUANTIZES_BLOCKS = QUANTIZES && INPUT_BLOCK_WIDTH;
  using Values = Vector<Input, WIDTH>;

  InputLoad<WIDTH> loads[HAS_ORDER ? 1 : VECTORS];
  Values gathered[HAS_ORDER ? VECTORS : 1];
  InputScale scales[VECTORS];

  static __forceinline__ int row_of(int i) { return (threadIdx.x + i * THREADS) / ACROSS; }
  static __forceinline__ int term_of(int i) { return (threadIdx.x + i * THREADS) % ACROSS * WIDTH; }

  static __forceinline__ void put(StagedInput& stage, int part, int row, int term, Unit unit) {
    auto words = bit_cast<uint4>(unit);
    if constexpr (IS_INT4)
      words = {__byte_perm(words.x, words.z, 0x5410), __byte_perm(words.x, words.z, 0x7632),
               __byte_perm(words.y, words.w, 0x5410), __byte_perm(words.y, words.w, 0x7632)};
    int plane = term / STEP * UNITS + term % LANE_TERMS / UNIT_TERMS;
    stage.units[part][plane][4 * row + term % STEP / LANE_TERMS] = words;
  }

  template <int N>
  static __forceinline__ void put_parts(StagedInput& stage, int row, int term, Vector<float, N> rest) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      Vector<bf16, N> high;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        float value = rest.at[i];
        high.at[i].bits = value != value ? 0x7fff : __float_as_uint(value) >> 16;
        rest.at[i] = isfinite(value) ? value - widen(high.at[i]) : 0;
      }
      put(stage, part, row, term, high);
    }
  }

  template <class T>
  static __forceinline__ void put_codes(StagedInput& stage, int row, int term, const Vector<T, WIDTH>& codes) {
    auto words = bit_cast<Vector<unsigned, sizeof(codes) / 4>>(codes);
#pragma unroll
    for (int unit = 0; unit < WIDTH / UNIT_TERMS; ++unit)
      put(stage, 0, row, term + unit * UNIT_TERMS, decode<T>(words, unit));
  }

  template <class T>
  static __forceinline__ void store(StagedInput& stage, int row, int term,
                                    const Vector<T, WIDTH>& values, Divisor divisor) {
    if constexpr (QUANTIZES)
      put_codes(stage, row, term, codes_of<InputCode>(convert_all<float>(values), divisor));
    else if constexpr (HAS_INPUT_CODES) put_codes(stage, row, term, values);
    else if constexpr (PARTS > 1) put_parts(stage, row, term, values);
    else put(stage, 0, row, term, values);
  }

  // The whole warp must call it.
  static __forceinline__ Divisor block_divisor(const Values& values) {
    unsigned largest = largest_in(values);
#pragma unroll
    for (int distance = 1; distance < INPUT_BLOCK_WIDTH / WIDTH; distance *= 2)
      largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
    return Divisor::of(scale_for<InputCode>(largest));
  }

 public:
  __forceinline__ void start(const Arguments& p, const Tile& tile, int chunk) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      int k = chunk + term_of(i);
      if (row_of(i) >= tile.rows || k >= tile.end) continue;
      Row row = tile.row(row_of(i));
      if constexpr (HAS_ORDER) {
        gathered[i] = {};
#pragma unroll
        for (int j = 0; j < WIDTH; ++j)
          if (k + j < tile.end) gathered[i].at[j] = element<Input>(p.x, row, entry<int>(p.order, 0, k + j));
      } else {
        loads[i] = load_input<WIDTH>(p, tile, row_of(i), k);
      }
      if (INPUT_BLOCK_WIDTH && !QUANTIZES && k % STEP == 0)
        scales[i] = element<InputScale>(p.x_scale, row, k / max(INPUT_BLOCK_WIDTH, 1));
    }
  }

  // Terms past the end become zeros. Rows past the end are left as they are, and their sums dropped.
  __forceinline__ void finish(const Tile& tile, int chunk, StagedInput& stage) {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      int row = row_of(i), term = term_of(i);
      bool has_row = row < tile.rows, exists = has_row && chunk + term < tile.end;
      if (!(QUANTIZES_BLOCKS ? __any_sync(~0u, has_row) : has_row)) continue;
      Values values = {};
      if (exists) values = HAS_ORDER ? gathered[HAS_ORDER * i] : loads[!HAS_ORDER * i].values();
      Divisor divisor = {exists && !QUANTIZES ? convert<float>(scales[i]) : 1};
      if (QUANTIZES) divisor = QUANTIZES_BLOCKS ? block_divisor(values) : row_divisors[row];
      if (!has_row) continue;
      if (INPUT_BLOCK_WIDTH && term % STEP == 0) stage.scales[term / STEP][row] = divisor.scale;
      store(stage, row, term, values, divisor);
    }
  }
};
