// The kernel before attention over a cache's compressed keys.
//
// Every block takes 16 columns and some chunks of 64 f16 rows. Those of mean keys leave their scores for the
// main kernel, and those of exact tokens leave a partial result for the merge. All of it is on the path to
// the output, so a block does little, and finds its addresses before it waits.
#include "attention/epilogue.cuh"
#include "cache/dots.cuh"

namespace turbo_fattn {

// Attention over exact rows, for 128 values. Warps share out a chunk's keys to score them, and then the
// values.
class ExactSums {
 public:
  DEVICE ExactSums(const CacheAttendParams& params, const QueryBlock& queries, int value_run)
      : params_(params), queries_(queries), first_value_(value_run * kRun) {}

  // A thread takes a quarter of a row.
  DEVICE const char* locate_values(int chunk) const {
    const int row = min(chunk * kChunkRows + int(threadIdx.x / 4), kExactRows - 1);
    return row_at(params_.attention.v, 0, row, queries_.head) +
           2 * min(first_fetched(), params_.attention.v.dim - 8);
  }

  DEVICE void fetch_values(const char* source) const {
    const int destination = params_.values + threadIdx.x / 4 * kValuePitch + 2 * (first_fetched() % kRun);
    UNROLL for (int value = 0; value < kRun / 4; value += 8) {
      copy_async_or_zero(destination + 2 * value, source + 2 * value,
                         first_fetched() + value < params_.attention.v.dim);
    }
    commit_copies();
  }

  // `scores` are those of the warp's rows from `first_row` on.
  DEVICE void add(FragmentC& scores, int first_row, const CacheLength& length, const Sequence& sequence) {
    const AttentionParams& attention = params_.attention;
    const auto peaks = shared_at<float[kCacheWarps]>(params_.peaks);
    const int g = fragment_g(), t = fragment_t(), warp = threadIdx.x / 32;
    const int positions[2] = {position_in(first_row + 2 * t, length),
                              position_in(first_row + 2 * t + 1, length)};
    UNROLL for (int half = 0; half < 2; ++half) {
      if (8 * half >= queries_.columns) break;
      const QueryRow row = queries_.row(g + 8 * half);
      float* pair = scores + 2 * half;
      if (__builtin_expect(attention.softcap != 0 || attention.slope_step != 0, false)) {
        const RowMask mask(attention, sequence, row);
        UNROLL for (int i = 0; i < 2; ++i) {
          if (attention.softcap != 0) pair[i] = cap_score<false>(attention, pair[i]);
          pair[i] = mask.add(pair[i], mask.distance_entry(positions[i], 0));
        }
      }
      const auto [start, end] = sequence.visible_keys(attention, row.query);
      UNROLL for (int i = 0; i < 2; ++i) pair[i] =
          positions[i] >= start && positions[i] < end ? pair[i] : -INFINITY;
      const float peak = max_lanes<1, 4>(fmaxf(pair[0], pair[1]));
      if (t == 0) peaks[g + 8 * half][warp] = peak;
    }
    __syncthreads();

    UNROLL for (int half = 0; half < 2; ++half) {
      if (8 * half >= queries_.columns) break;
      const float4* eight = reinterpret_cast<const float4*>(peaks[g + 8 * half]);
      const float4 a = eight[0], b = eight[1];
      const float peak =
          fmaxf(fmaxf(fmaxf(a.x, a.y), fmaxf(a.z, a.w)), fmaxf(fmaxf(b.x, b.y), fmaxf(b.z, b.w)));
      Softmax& softmax = softmax_[half];
      const float factor = softmax.raise_to(reference_for(peak));
      UNROLL for (FragmentC& sums : sums_) sums[2 * half] *= factor, sums[2 * half + 1] *= factor;
      *shared_at<uint32_t>(params_.weights + (g + 8 * half) * kWeightPitch + 16 * warp + 4 * t) =
          to_half_pair(softmax.weight(scores[2 * half]), softmax.weight(scores[2 * half + 1]));
    }
    await_copies<0>();
    __syncthreads();

    // A column of ones sums the weights.
    constexpr uint32_t kOnes = 0x3c003c00;
    const int row = lane_index() % 16, side = lane_index() / 16 * 16;
    UNROLL for (int key = 0; key < kChunkRows; key += 16) {
      FragmentA weights, values;
      load_matrices<false>(weights, shared_at(params_.weights + row * kWeightPitch + 2 * key + side));
      load_matrices<true>(values, shared_at(params_.values + (key + row) * kValuePitch + 32 * warp + side));
      HalfProduct::accumulate(sums_[0], weights, {values[0], values[1]});
      HalfProduct::accumulate(sums_[1], weights, {values[2], values[3]});
      HalfProduct::accumulate(sums_[2], weights, {kOnes, kOnes});
    }
  }

  DEVICE void write(int entry, bool is_refused) const {
    const int first = first_value_ + threadIdx.x / 32 * 16 + 2 * fragment_t();
    UNROLL for (int half = 0; half < 2; ++half) {
      if (fragment_g() + 8 * half >= queries_.columns) continue;
      const RunPartials<kF32> partial(params_.attention, queries_.row(fragment_g() + 8 * half), first, entry);
      UNROLL for (int i = 0; i < 2; ++i) {
        reinterpret_cast<float2*>(partial.values)[4 * i] = {sums_[i][2 * half], sums_[i][2 * half + 1]};
      }
      if (first % kRun == 0) {
        *partial.states = {softmax_[half].reference, is_refused ? NAN : sums_[2][2 * half], 1, 0};
      }
    }
  }

 private:
  static constexpr int kValuePitch = 2 * kRun + 16, kWeightPitch = 2 * kChunkRows + 16;
  static_assert(kChunkRows * kValuePitch == kChunkValueBytes &&
                kCacheColumns * kWeightPitch == kChunkWeightBytes);

  DEVICE int first_fetched() const { return first_value_ + threadIdx.x % 4 * (kRun / 4); }

  const CacheAttendParams& params_;
  const QueryBlock& queries_;
  const int first_value_;
  Softmax softmax_[2];
  FragmentC sums_[3] = {};
};

DEVICE void store_run_scores(const AttentionParams& params, const QueryBlock& queries,
                             const FragmentC& scores, int first_run) {
  UNROLL for (int half = 0; half < 2; ++half) {
    if (8 * half >= queries.columns) break;
    const int column = fragment_g() + 8 * half, run = first_run + 2 * fragment_t();
    float* pair = reinterpret_cast<float*>(queries.row(column).in(params.run_scores, 0)) + run;
    UNROLL for (int i = 0; i < 2; ++i) {
      if (column < queries.columns && run + i < params.run_scores.dim) pair[i] = scores[2 * half + i];
    }
  }
}

// Few registers, so that the main kernel can set itself up beside it.
__global__ void __maxnreg__(64) begin_attention(const __grid_constant__ CacheAttendParams params) {
  allow_next_kernel();
  const AttentionParams& attention = params.attention;
  const QueryBlock queries(params);
  const int exact_blocks = attention.value_runs * params.exact_splits.value, warp_row = threadIdx.x / 32 * 8;
  const bool is_exact = blockIdx.y < exact_blocks;
  int value_run = blockIdx.y;
  const int entry = take_coordinate(value_run, params.exact_splits);
  int chunk = is_exact ? entry : blockIdx.y - exact_blocks;
  const auto locate_row = [&] {
    const int row = min(chunk * kChunkRows + warp_row + fragment_g(),
                        (is_exact ? kExactRows : attention.run_scores.dim) - 1);
    return row_at(is_exact ? attention.k : params.means, 0, row, queries.head);
  };
  ExactSums sums(params, queries, value_run);
  const char *query = queries.locate(threadIdx.x / 16), *row = locate_row(),
             *values = sums.locate_values(chunk);
  pin(query), pin(row), pin(values);
  if (64 * fragment_t() < attention.k.dim) prefetch(row + 128 * fragment_t());
  if (is_exact) prefetch(values);
  // The first read of each line of the parameters is slow, so all are read here, to no other effect.
  int touched = 0;
  UNROLL for (int word = 0; word < int(sizeof params / 4); word += 16) touched ^=
      reinterpret_cast<const int*>(&params)[word];
  prefetch(reinterpret_cast<const char*>(params.length) + (touched & 4));
  await_previous_kernel();

  RowDots product;
  product.load(row, attention.k.dim);
  if (is_exact) sums.fetch_values(values);
  const CacheLength length = *params.length;
  queries.stage(query);
  Sequence sequence;
  sequence.take(attention, 0, length.tokens);
#pragma unroll 1
  while (true) {
    FragmentC scores = {};
    product.score(scores, queries, attention.k.dim);
    const int first_row = chunk * kChunkRows + warp_row;
    is_exact ? sums.add(scores, first_row, length, sequence)
             : store_run_scores(attention, queries, scores, first_row);

    chunk += is_exact ? params.exact_splits.value : gridDim.y - exact_blocks;
    const int rows =
        is_exact ? kExactRows : (length.recent_start - kFirstTokens + kRunTokens - 1) / kRunTokens;
    if (chunk * kChunkRows >= rows) break;
    // Most of a prompt's queries see only the first tokens.
    if (is_exact &&
        sequence.visible_keys(attention, queries.row(kCacheColumns).query).end <= length.recent_start)
      break;
    product.load(locate_row(), attention.k.dim);
    __syncthreads();
    if (is_exact) sums.fetch_values(sums.locate_values(chunk));
  }
  if (is_exact) sums.write(entry, length.refused);
}

}  // namespace turbo_fattn

const void* turbo_fattn_begin_attention_kernel() {
  return reinterpret_cast<const void*>(turbo_fattn::begin_attention);
}
