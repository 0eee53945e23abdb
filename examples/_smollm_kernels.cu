// What a Llama model does between its linear layers. _smollm_kernels.py defines the names in
// capitals, and has each kernel in NumPy too. Every block has THREADS threads.

using float32 = float;

struct bfloat16 {
  unsigned short bits;

  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
  __device__ void operator=(float value) {
    const unsigned wide = __float_as_uint(value);
    bits = isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // ties to even
  }
};

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Gives every thread the combination of all their values. It is also a barrier.
template <class Combine>
__device__ float over_block(float value, Combine combine) {
  __shared__ float of_warps[THREADS / 32];
  for (int lanes = 16; lanes > 0; lanes /= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, lanes));
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warps[0];
  for (int warp = 1; warp < THREADS / 32; ++warp) value = combine(value, of_warps[warp]);
  __syncthreads();  // the next call overwrites of_warps
  return value;
}

// One block for each row.
extern "C" __global__ void look_up(const NUMBER* table, const int* tokens, const int* position,
                                   NUMBER* out) {
  const int row = blockIdx.x, token = tokens[*position + row];
  for (int i = threadIdx.x; i < WIDTH; i += THREADS)
    out[row * WIDTH + i] = table[token * WIDTH + i];
}

// One block for each row.
extern "C" __global__ void normalise(const NUMBER* x, const float* gain, NUMBER* out) {
  x += blockIdx.x * WIDTH;
  out += blockIdx.x * WIDTH;
  float squares = 0;
  for (int i = threadIdx.x; i < WIDTH; i += THREADS) squares += x[i] * x[i];
  const float scale = rsqrtf(over_block(squares, Sum()) / WIDTH + float(EPSILON));
  for (int i = threadIdx.x; i < WIDTH; i += THREADS) out[i] = x[i] * scale * gain[i];
}

// Element i of a head after RoPE. `turn` is one position's cosines, then its sines.
__device__ float rotated(const NUMBER* head, const float* turn, int i) {
  constexpr int HALF = HEAD_WIDTH / 2;
  const float partner = i < HALF ? -head[i + HALF] : +head[i - HALF];
  return head[i] * turn[i % HALF] + partner * turn[HALF + i % HALF];
}

// One block for each query head, which takes the rows in turn. Blocks that share a key head all
// store the same values in the cache, so none has to wait for another.
extern "C" __global__ void __launch_bounds__(THREADS)
    attend(const NUMBER* qkv, const float* turns, const int* position, float* keys, float* values,
           NUMBER* out, int rows) {
  static_assert(THREADS % HEAD_WIDTH == 0, "the threads must divide into whole heads");
  constexpr int TEAMS = THREADS / HEAD_WIDTH;
  __shared__ float query[HEAD_WIDTH], shares[CAPACITY], of_teams[TEAMS][HEAD_WIDTH];
  const int head = blockIdx.x, key_head = head / (HEADS / KEY_HEADS);
  const int team = threadIdx.x / HEAD_WIDTH, i = threadIdx.x % HEAD_WIDTH;
  keys += key_head * HEAD_WIDTH * CAPACITY;
  values += key_head * CAPACITY * HEAD_WIDTH;

  for (int row = 0; row < rows; ++row) {
    const int now = *position + row;
    if (team == 0) {
      const NUMBER* heads = qkv + row * (HEADS + 2 * KEY_HEADS) * HEAD_WIDTH;
      const float* turn = turns + now * HEAD_WIDTH;
      query[i] = rotated(heads + head * HEAD_WIDTH, turn, i) * rsqrtf(HEAD_WIDTH);
      keys[i * CAPACITY + now] = rotated(heads + (HEADS + key_head) * HEAD_WIDTH, turn, i);
      values[now * HEAD_WIDTH + i] = heads[(HEADS + KEY_HEADS + key_head) * HEAD_WIDTH + i];
    }
    __syncthreads();

    float most = -3e38f, total = 0, mixed = 0;
    for (int past = threadIdx.x; past <= now; past += THREADS) {
      float score = 0;
#pragma unroll
      for (int j = 0; j < HEAD_WIDTH; ++j) score += query[j] * keys[j * CAPACITY + past];
      shares[past] = score;
      most = fmaxf(most, score);
    }
    most = over_block(most, Max());
    for (int past = threadIdx.x; past <= now; past += THREADS)
      total += shares[past] = expf(shares[past] - most);
    total = over_block(total, Sum());

#pragma unroll 8
    for (int past = team; past <= now; past += TEAMS)
      mixed += shares[past] * values[past * HEAD_WIDTH + i];
    of_teams[team][i] = mixed;
    __syncthreads();
    if (team == 0) {
      for (int other = 1; other < TEAMS; ++other) mixed += of_teams[other][i];
      out[(row * HEADS + head) * HEAD_WIDTH + i] = mixed / total;
    }
  }
}

// One block.
extern "C" __global__ void append_likeliest(const float* logits, int* tokens, int* position) {
  __shared__ int likeliest;
  if (threadIdx.x == 0) likeliest = VOCABULARY - 1;
  float most = -3e38f;
  int mine = 0;
#pragma unroll 16
  for (int token = threadIdx.x; token < VOCABULARY; token += THREADS)
    if (logits[token] > most) most = logits[token], mine = token;
  if (over_block(most, Max()) == most) atomicMin(&likeliest, mine);
  __syncthreads();
  if (threadIdx.x == 0) tokens[++*position] = likeliest;
}
