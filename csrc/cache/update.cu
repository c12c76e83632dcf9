// The kernels that change a cache. To append, `compress` takes the runs that have aged, and `keep` then
// reuses their exact rows.
#include "cache/length.cuh"
#include "kv/bytes.cuh"
#include "kv/runs.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

// Every token passes through f16, so that its bytes do not depend on how it was appended.
DEVICE float saturate_to_half(float x, uint32_t& status) {
  status |= !isfinite(x) ? kStatusNonFinite : fabsf(x) > kLargestHalf ? kStatusSaturated : 0;
  return isfinite(x) ? fminf(fmaxf(x, -kLargestHalf), kLargestHalf) : NAN;
}

// A block takes 128 values of one head of one run of tokens.
__global__ void __launch_bounds__(32 * kCacheWarps, 2)
    compress(const __grid_constant__ CacheAppendParams params) {
  constexpr int kRowsAtOnce = 32 * kCacheWarps / kRunLanes;
  uint16_t (*rows)[kRun] = shared_at<uint16_t[kRun]>(0);
  char* encoded = shared_at(kRunTokens * sizeof *rows + threadIdx.x / kRunLanes * kEncodedRunBytes);
  static_assert(kRunTokens * sizeof *rows + kRowsAtOnce * kEncodedRunBytes + sizeof(float) * kRun ==
                kCompressBytes);
  float* means = shared_at<float>(kCompressBytes - sizeof(float) * kRun);
  const CacheSide& side = params.sides[blockIdx.y];
  int run = blockIdx.x;
  const int row_run = take_coordinate(run, params.row_runs), head = take_coordinate(run, params.heads);
  const int first = row_run * kRun + share_start();
  await_previous_kernel();
  allow_next_kernel();

  const CacheLength before = params.lengths[0], after = appended(before, params);
  if (blockIdx.x + blockIdx.y + threadIdx.x == 0) params.lengths[1] = after;
  run += (before.recent_start - kFirstTokens) / kRunTokens;
  const int run_start = kFirstTokens + run * kRunTokens, start = max(run_start, before.recent_start);
  const int count = min(run_start + kRunTokens, after.recent_start) - start;
  if (count <= 0 || row_run * kRun >= side.source.dim) return;

  uint32_t status = 0;
#pragma unroll 2
  for (int row = threadIdx.x / kRunLanes; row < count; row += kRowsAtOnce) {
    const int token = start + row - before.tokens;
    const RowTensor& tensor = token < 0 ? side.exact : side.source;
    const char* source = row_at(tensor, 0, token < 0 ? exact_row(start + row) : token, head);
    PlainBits<kShare> bits;
    bits.load(tensor, source + first * value_bytes(tensor.format), first);
    Share x;
    bits.widen(x, tensor.format);
    Words<kShare / 2> pairs;
    UNROLL for (int i = 0; i < kShare; i += 2) {
      pairs.of[i / 2] = to_half_pair(saturate_to_half(x[i], status), saturate_to_half(x[i + 1], status));
    }
    *reinterpret_cast<decltype(pairs)*>(&rows[row][share_start()]) = pairs;
  }
  __syncthreads();

  // A run that a rollback cut keeps its mean. The sum is in the CPU back end's order.
  if (const int value = row_run * kRun + threadIdx.x; threadIdx.x < kRun) {
    float mean = 0;
    if (side.means.data && value < side.means.dim) {
      char* stored = row_at(side.means, 0, run, head) + 2 * value;
      if (start == run_start) {
        float sum = 0, finite = 0;
#pragma unroll 8
        for (int row = 0; row < count; ++row) {
          const float x = from_half(rows[row][threadIdx.x]);
          if (x == x) sum += x, ++finite;
        }
        store_halfword(stored, to_half(__fdiv_rn(sum, fmaxf(finite, 1))));
      }
      mean = from_half(load_halfword(stored));
    }
    means[threadIdx.x] = mean;
  }
  __syncthreads();

  const int offset = row_run * side.run_bytes, bytes = min(side.run_bytes, side.row_bytes - offset);
#pragma unroll 1
  for (int done = 0; done < count; done += kRowsAtOnce) {
    // Lanes without a row must join the shuffles.
    const int row = done + threadIdx.x / kRunLanes;
    const auto pairs = *reinterpret_cast<const Words<kShare / 2>*>(&rows[min(row, count - 1)][share_start()]);
    Share x;
    UNROLL for (int i = 0; i < kShare; ++i) {
      x[i] = from_half(pairs.of[i / 2] >> i % 2 * 16) - means[share_start() + i];
    }
    __syncwarp();
    status |= encode_share(x, encoded, side.compressed.format, true, side.search);
    __syncwarp();
    if (row >= count) continue;
    copy_bytes<kRunLanes>(row_at(side.compressed, 0, start - kFirstTokens + row, head) + offset, encoded,
                          bytes, side.aligned_runs);
  }
  if (status) atomicOr(params.status, status);
}

// A warp takes one head of one token, among the first few and the last that the ring can hold.
//
// Exact values are always finite, because a zero weight would spread a NaN. The key gets it in their place.
__global__ void keep(const __grid_constant__ CacheAppendParams params) {
  int index = blockIdx.x * warp_count() + warp_index();
  const int head = take_coordinate(index, params.heads), count = min(params.tokens, kExactRows);
  const int token = index < kFirstTokens ? index : params.tokens - count + index;
  await_previous_kernel();
  allow_next_kernel();

  const CacheLength after = params.lengths[1];
  if (blockIdx.x + threadIdx.x == 0) {
    params.lengths[0] = after;
    if (after.refused) atomicOr(params.status, kStatusRowOutOfRange);
  }
  const int position = after.tokens - params.tokens + token;
  if (after.refused || index >= count || (position >= kFirstTokens && position < after.recent_start)) return;

  uint32_t status = 0;
  for (const CacheSide& side : params.sides) {
    for (int first = 4 * lane_index(); first < side.source.dim; first += kRun) {
      PlainBits<4> bits;
      bits.load(side.source, row_at(side.source, 0, token, head) + first * value_bytes(side.source.format),
                first);
      Quad x;
      bits.widen(x, side.source.format);
      UNROLL for (float& value : x) value = saturate_to_half(value, status),
                                    value = value == value ? value : 0;
      store_aligned(row_at(side.exact, 0, exact_row(position), head) + 2 * first, kF16, narrow_quad(x, kF16));
    }
  }
  if (__any_sync(kAllLanes, status & kStatusNonFinite) && lane_index() == 0) {
    store_halfword(row_at(params.sides[0].exact, 0, exact_row(position), head), to_half(NAN));
  }
  if (status) atomicOr(params.status, status);
}

__global__ void truncate(const __grid_constant__ TruncateParams params) {
  await_previous_kernel();
  allow_next_kernel();
  if (threadIdx.x != 0) return;
  CacheLength& length = *params.length;
  length = {min(length.tokens, params.tokens), min(length.recent_start, max(params.tokens, kFirstTokens)),
            false};
}

// Gives decoded f32 keys their runs' means back. A warp takes a row.
__global__ void add_means(const __grid_constant__ AddMeansParams params) {
  int token = blockIdx.x * warp_count() + warp_index();
  const bool is_live = token < params.rows;
  const int head = take_coordinate(token, params.heads);
  await_previous_kernel();
  allow_next_kernel();
  if (!is_live) return;
  float* key = reinterpret_cast<float*>(row_at(params.keys, 0, token, head));
  const char* mean = row_at(params.means, 0, (params.first_key + token) / kRunTokens, head);
  for (int i = lane_index(); i < params.keys.dim; i += 32) key[i] += from_half(load_halfword(mean + 2 * i));
}

}  // namespace turbo_fattn

const void* turbo_fattn_compress_kernel() { return reinterpret_cast<const void*>(turbo_fattn::compress); }
const void* turbo_fattn_keep_kernel() { return reinterpret_cast<const void*>(turbo_fattn::keep); }
const void* turbo_fattn_truncate_kernel() { return reinterpret_cast<const void*>(turbo_fattn::truncate); }
const void* turbo_fattn_add_means_kernel() { return reinterpret_cast<const void*>(turbo_fattn::add_means); }
