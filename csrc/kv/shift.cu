// The context shift: decode a key's rotary runs, turn their pairs, and encode them again.
//
// A pair's values can be in different runs, so a block takes whole rows and they meet in shared memory.
#include "kv/bytes.cuh"
#include "kv/runs.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

// The angle is reduced in f64, since offsets reach millions.
DEVICE void turn(float& a, float& b, int offset, float frequency) {
  constexpr double kTurnsPerRadian = 0.15915494309189535;
  const double turns = offset * kTurnsPerRadian * frequency;
  float sine, cosine;
  sincospif(2 * static_cast<float>(turns - rint(turns)), &sine, &cosine);
  const float turned = a * cosine - b * sine;
  b = a * sine + b * cosine;
  a = turned;
}

// A search needs more registers, so calls without one have an instance of their own.
template <bool kSearches>
__global__ void shift(const __grid_constant__ ShiftParams params) {
  __shared__ __align__(16) float values[kWriteRuns * kRun];
  __shared__ __align__(16) char encoded[kWriteRuns][kEncodedRunBytes];
  const RowTensor& cache = params.cache;
  const int block_run = threadIdx.x / kRunLanes;
  int block_row = block_run;
  const int row_run = take_coordinate(block_row, params.runs), run = params.first_run + row_run;
  int key = blockIdx.x * params.block_rows + block_row;
  const bool has_row = block_row < params.block_rows && key < params.rows;
  const int head = take_coordinate(key, params.heads);
  await_previous_kernel();
  allow_next_kernel();

  const int64_t slot = !has_row ? -1 : params.slots.data ? index_at(params.slots, key) : key;
  if (slot >= params.capacity && params.status) atomicOr(params.status, kStatusRowOutOfRange);
  const int offset = slot >= 0 && slot < params.capacity ? params.offsets[key] : 0;
  if (!__syncthreads_or(offset)) return;

  // Lanes without a key must join the shuffles, so they work on the first.
  const uint64_t place = offset ? slot : 0;
  char* row = row_at(cache, place / params.tokens, place % params.tokens, head);
  const int first = run * kRun + share_start();
  Share x;
  load_share(x, cache, row, first);
  if (is_turbo(cache.format)) unrotate(x), clear_from(x, cache.dim - first);
  float4* share = reinterpret_cast<float4*>(values + threadIdx.x * kShare);
  UNROLL for (int i = 0; i < kShare; i += 4) share[i / 4] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
  __syncthreads();

  float* rotary = values + (block_run - row_run) * kRun + params.start % kRun;
  const int row_lanes = params.runs.value * kRunLanes, pairs = offset ? params.pairs : 0;
  for (int pair = row_run * kRunLanes + threadIdx.x % kRunLanes; pair < pairs; pair += row_lanes) {
    float* a = rotary + (params.interleaved ? 2 * pair : pair);
    turn(*a, a[params.interleaved ? 1 : pairs], offset, params.frequencies[pair]);
  }
  __syncthreads();

  set_quads(x, [&](Quad& quad, int i) { copy_quad(quad, share[i / 4]); });
  const uint32_t status =
      encode_share(x, encoded[block_run], cache.format, true, kSearches ? params.search : kSearchNone);
  __syncwarp();
  if (!offset) return;
  const int run_start = run * params.run_bytes;
  const int start = max(params.first_byte, run_start),
            end = min(params.end_byte, run_start + params.run_bytes);
  copy_bytes<kRunLanes>(row + start, encoded[block_run] + start - run_start, end - start,
                        params.aligned_words);
  if (status && params.status) atomicOr(params.status, status);
}

}  // namespace turbo_fattn

const void* turbo_fattn_shift_kernel() { return reinterpret_cast<const void*>(turbo_fattn::shift<false>); }
const void* turbo_fattn_searching_shift_kernel() {
  return reinterpret_cast<const void*>(turbo_fattn::shift<true>);
}
