// The kernels before and after attention over a cache's compressed keys.
#include "attention/epilogue.cuh"
#include "cache/dots.cuh"

namespace turbo_fattn {

constexpr int kLineBytes = 128;

DEVICE int compressed_runs(const CacheLength& length) {
  return (length.recent_start - kFirstTokens + kRunTokens - 1) / kRunTokens;
}

// Leaves each query's score with each run's mean key in `run_scores`. Warps take turns at 8 runs.
__global__ void __maxnreg__(64) dot_means(const __grid_constant__ CacheAttendParams params) {
  const AttentionParams& attention = params.attention;
  const QueryBlock queries(params);
  const RowTensor& means = attention.k;
  const int room = attention.run_scores.dim, stride = 8 * kCacheWarps * gridDim.y;
  int run = 8 * (kCacheWarps * blockIdx.y + warp_index());
  const auto lane_row = [&] { return row_at(means, 0, min(run + fragment_g(), room - 1), queries.head); };
  RowDots<1, 4> product{means, lane_row()};

  // The main kernel sets itself up meanwhile.
  allow_next_kernel();
  if (kLineBytes * fragment_t() < 2 * means.dim) prefetch(product.start + kLineBytes * fragment_t());
  await_previous_kernel();
  product.load(0);
  const int runs = min(compressed_runs(*params.length), room);
  queries.stage();
#pragma unroll 1
  while (run < runs) {
    product.multiply(queries);
    UNROLL for (int i = 0; i < 4; ++i) {
      const int column = fragment_g() + i / 2 * 8, mine = run + 2 * fragment_t() + i % 2;
      const float score = product.dots[0][i] * queries.scale(column);
      if (column < queries.columns && mine < runs) {
        *reinterpret_cast<float*>(queries.row(column).in(attention.run_scores, mine)) = score;
      }
      product.dots[0][i] = 0;
    }
    run += stride, product.start = lane_row();
    if (run < runs) product.load(0);
  }
}

// The first tokens and then the recent ones, as far as a block's queries may see them.
struct ExactKeys {
  int skipped, count, first_ring_row;

  DEVICE ExactKeys(const CacheLength& length, int visible_end)
      : skipped(length.recent_start - kFirstTokens),
        count(max(min(visible_end, kFirstTokens), visible_end - skipped)),
        first_ring_row(exact_row(length.recent_start)) {}

  DEVICE int position(int key) const { return key < kFirstTokens ? key : key + skipped; }

  // Keys past the last get some row.
  DEVICE uint32_t row(int key) const {
    const int unwrapped = first_ring_row + min(key, kExactRows) - kFirstTokens;
    return key < kFirstTokens ? key : unwrapped < kExactRows ? unwrapped : unwrapped - kRingTokens;
  }
};

// Attention over the exact rows, joined with the result over the compressed ones that is in the output.
//
// A block takes 16 columns and 128 values. Its warps share out the keys to score them, and then the values to
// sum them. It has few registers, so that it can do all that beside the kernels that it then waits for.
__global__ void __maxnreg__(64) attend_exact(const __grid_constant__ CacheAttendParams params) {
  constexpr int kGroups = (kExactRows - 1) / (8 * kCacheWarps) + 1, kKeys = 8 * kCacheWarps * kGroups;
  constexpr int kWeightPitch = 2 * kKeys + 16, kTilesAtOnce = 5;
  static_assert(kCacheColumns * kWeightPitch == kExactWeightBytes && kKeys % (16 * kTilesAtOnce) == 0);
  const auto warp_peaks = shared_at<float[kCacheColumns]>(params.warp_states),
             warp_sums = warp_peaks + kCacheWarps;
  const AttentionParams& attention = params.attention;
  const QueryBlock queries(params);
  const int warp = warp_index(), g = fragment_g(), t = fragment_t();
  const bool follows = params.earlier_log_sum_exp.data;
  // The less code, the less time goes to fetching it.
  __builtin_assume(!attention.mask.data && !attention.log_sum_exp.data && !attention.unrotate_output);
  __builtin_assume(!attention.sequences.stored_end);

  // The attention kernels let this one start only after their own wait, so its inputs are final. The fence
  // keeps an earlier call's out of the L1 cache.
  allow_next_kernel();
  follows ? __threadfence() : await_previous_kernel();
  const CacheLength length = *params.length;
  Sequence sequence;
  sequence.take(attention, 0, length.tokens);
  const ExactKeys keys(length, sequence.visible_keys(attention, queries.row(kCacheColumns).query).end);
  const char *k = row_at(attention.k, 0, 0, queries.head), *v = row_at(attention.v, 0, 0, queries.head);
  const uint32_t k_stride = attention.k.token_stride, v_stride = attention.v.token_stride;
#pragma unroll 1
  for (int key = threadIdx.x; key < keys.count; key += blockDim.x) {
#pragma unroll 1
    for (int byte = 0; byte < 2 * attention.k.dim; byte += kLineBytes)
      prefetch(k + keys.row(key) * k_stride + byte);
#pragma unroll 1
    for (int byte = 2 * kRun * blockIdx.y; byte < 2 * min(attention.v.dim, kRun * (blockIdx.y + 1));
         byte += kLineBytes) {
      prefetch(v + keys.row(key) * v_stride + byte);
    }
  }
  queries.stage();

  const int first_key = 8 * kGroups * warp;
  RowDots<kGroups, 1> product{attention.k, k};
  auto& scores = product.dots;
  Softmax softmax[2];
  if (first_key < keys.count) {
    UNROLL for (int group = 0; group < kGroups; ++group) {
      product.rows[group] = keys.row(first_key + 8 * group + g) * k_stride;
    }
    product.load(0);
    product.multiply(queries);
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    float peak = -INFINITY;
    if (first_key < keys.count) {
      const RowMask mask(attention, sequence, queries.row(g + 8 * half));
      const float scale = queries.scale(g + 8 * half);
      UNROLL for (int i = 0; i < 2 * kGroups; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score *= scale;
        if (attention.softcap != 0) score = cap_score<false>(attention, score);
        score = mask.apply(score, mask.entry(keys.position(first_key + i / 2 * 8 + 2 * t + i % 2)));
        peak = fmaxf(peak, score);
      }
    }
    peak = max_lanes<1, 4>(peak);
    if (t == 0) warp_peaks[warp][g + 8 * half] = peak;
  }
  __syncthreads();

  // The weights take the queries' place.
  UNROLL for (int half = 0; half < 2; ++half) {
    const int column = g + 8 * half;
    softmax[half].raise_to(
        reference_for(max_lanes<1, 4>(fmaxf(warp_peaks[t][column], warp_peaks[t + 4][column]))));
    float sum = 0;
    UNROLL for (int group = 0; group < kGroups; ++group) {
      float pair[2] = {};
      UNROLL for (int i = 0; i < 2; ++i) {
        if (first_key < keys.count) pair[i] = softmax[half].weight(scores[group][2 * half + i]);
      }
      sum += pair[0] + pair[1];
      *shared_at<uint32_t>(column * kWeightPitch + 2 * (first_key + 8 * group + 2 * t)) =
          to_half_pair(pair[0], pair[1]);
    }
    sum = sum_lanes<1, 4>(sum);
    if (t == 0) warp_sums[warp][column] = sum;
  }
  __syncthreads();

  // A lane loads values 2g and 2g + 1 of the warp's 16, so that it ends with values 4t to 4t + 3.
  const int first_value = blockIdx.y * kRun + 16 * warp;
  const char* pairs = v + 2 * min(first_value + 2 * g, attention.v.dim - 2);
  FragmentC sums[2] = {};
#pragma unroll 1
  for (int done = 0; done < keys.count; done += 16 * kTilesAtOnce) {
    uint32_t words[kTilesAtOnce][4];
    UNROLL for (int i = 0; i < 4 * kTilesAtOnce; ++i) {
      const int key = done + i / 2 * 8 + 2 * t + i % 2;
      words[i / 4][i % 4] =
          key < keys.count ? *reinterpret_cast<const uint32_t*>(pairs + keys.row(key) * v_stride) : 0;
    }
    UNROLL for (int tile = 0; tile < kTilesAtOnce; ++tile) {
      FragmentA weights;
      load_matrices<false>(weights, shared_at(lane_index() % 16 * kWeightPitch + 2 * (done + 16 * tile) +
                                              lane_index() / 16 * 16));
      const uint32_t (&rows)[4] = words[tile];
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        const uint32_t halves = odd ? 0x7632 : 0x5410;
        HalfProduct::accumulate(
            sums[odd], weights,
            {__byte_perm(rows[0], rows[1], halves), __byte_perm(rows[2], rows[3], halves)});
      }
    }
  }

  Partial<4> results[2];
  QueryRow rows[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const int column = g + 8 * half;
    rows[half] = queries.row(column);
    softmax[half].sum =
        length.refused ? NAN : sum_lanes<1, 4>(warp_sums[t][column] + warp_sums[t + 4][column]);
    results[half] = {softmax[half],
                     {sums[0][2 * half], sums[1][2 * half], sums[0][2 * half + 1], sums[1][2 * half + 1]}};
  }
  const int first = first_value + 4 * t;
  const auto first_of = [&](int half) { return g + 8 * half < queries.columns ? first : attention.out.dim; };
  if (follows) {
    await_previous_kernel();
    PlainBits<4> bits[2];
    float log_sum_exps[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      bits[half].load(attention.out, rows[half].in(attention.out, first), first_of(half));
      log_sum_exps[half] = *reinterpret_cast<const float*>(rows[half].in(params.earlier_log_sum_exp, 0));
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      Partial<4>& result = results[half];
      const float level = fmaf(log_sum_exps[half], kLog2E, spared_bias(attention, sequence, rows[half]));
      const float factor = result.softmax.raise_to(level), weight = result.softmax.weight(level);
      Quad earlier;
      bits[half].widen(earlier, attention.out.format);
      result.softmax.sum += weight;
      UNROLL for (int i = 0; i < 4; ++i) result.values[i] =
          fmaf(result.values[i], factor, weight * earlier[i]);
    }
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    write_output(attention, sequence, rows[half], rows[half].in(attention.out, first), first_of(half),
                 results[half]);
  }
}

}  // namespace turbo_fattn

const void* turbo_fattn_dot_means_kernel() { return reinterpret_cast<const void*>(turbo_fattn::dot_means); }
const void* turbo_fattn_attend_exact_kernel() {
  return reinterpret_cast<const void*>(turbo_fattn::attend_exact);
}
