// Chunked prefill on any tensor cores. Each warp holds 16 rows of the state, and the first two also score the
// chunk. The next chunk is copied meanwhile.
#include "lightning/chunk.cuh"

namespace turbo_fattn::lightning {

template <Format kFormat, int kDim>
class PortableBlock {
 public:
  DEVICE PortableBlock(const LightningChunkParams& params, const Segment& segment)
      : params_(params),
        segment_(segment),
        first_value_(16 * warp_index()),
        state_(segment.entry, first_value_) {}

  DEVICE void run() {
    const int chunks = Tiles::count(segment_);
    if (chunks > 0) fill(chunk_at(0));
    for (int index = 0; index < chunks; ++index) {
      await_copies<0>();
      __syncthreads();
      if (index + 1 < chunks) fill(chunk_at(index + 1));
      process(chunk_at(index));
    }
    state_.store(segment_.exit, first_value_);
  }

 private:
  static constexpr int kTokens = kLightningPortableChunk;
  using Product = ProductOf<kFormat>;
  using Tiles = Chunk<kFormat, kDim, kTokens>;
  using Rows = typename Tiles::Rows;
  using State = StateRows<kFormat, kDim>;

  DEVICE Tiles chunk_at(uint32_t index) const {
    return Tiles(params_, segment_, index, index % kLightningPortableSlots, 0);
  }

  // Rows after the sequence's last become zeros.
  DEVICE void fill(const Tiles& chunk) const {
    const auto copy = [&](int tile, const RowTensor& tensor, int first_value, int panels) {
      const int value = threadIdx.x % 8 * 8;
      for (int token = threadIdx.x / 8; token < kTokens; token += blockDim.x / 8) {
        const char* row =
            segment_.row(tensor, chunk.first + min(token, chunk.live - 1)) + 2 * (first_value + value);
        UNROLL for (int panel = 0; panel < 2; ++panel) {
          if (panel == panels) break;
          copy_async_or_zero(tile + Rows::offset(token, value) + panel * Rows::kPanelBytes,
                             row + panel * kPanelRowBytes, token < chunk.live);
        }
      }
    };
    if (!params_.summarises) copy(chunk.queries(), params_.call.q, 0, Rows::kPanels);
    copy(chunk.keys(), params_.call.k, 0, Rows::kPanels);
    copy(chunk.values(), params_.call.v, segment_.first_value, params_.panels);
    commit_copies();
  }

  DEVICE void process(const Tiles& chunk) {
    if (threadIdx.x < kTokens) chunk.publish_value_weight(segment_.rate);
    typename Tiles::Values values, weighted;
    if (params_.summarises) {
      __syncthreads();
      chunk.load_values(values, weighted, first_value_);
      return advance_state(chunk, weighted);
    }
    if (first_value_ < kTokens) score(chunk, first_value_);
    typename State::Packed packed;
    typename Tiles::Sums out = {};
    const RowUnits<kFormat> units = state_.pack(packed);
    UNROLL for (int step = 0; step < kDim / 16; ++step) add_dots(out, packed[step], chunk.queries(), step);
    __syncthreads();

    chunk.weigh_state_term(out, units);
    chunk.load_values(values, weighted, first_value_);
    UNROLL for (int step = 0; step < kTokens / 16; ++step) add_dots(out, values[step], chunk.scores(), step);
    __syncwarp();
    chunk.stage_output(out, first_value_);
    advance_state(chunk, weighted);
    __syncthreads();
    chunk.write_output(params_.call.out, segment_, first_value_ / kPanelValues);
  }

  DEVICE void score(const Tiles& chunk, int first_query) const {
    typename Tiles::Sums dots = {};
    UNROLL for (int step = 0; step < kDim / 16; ++step) {
      FragmentA queries;
      load_matrices<false>(queries, square_row(chunk.queries(), first_query, 16 * step));
      add_dots(dots, queries, chunk.keys(), step);
    }
    chunk.publish_scores(dots, first_query, segment_.rate, params_.call.scale);
  }

  // Adds the products of `a` with 16 values of each of a tile's rows.
  static DEVICE void add_dots(typename Tiles::Sums& sums, const FragmentA& a, int tile, int step) {
    UNROLL for (int token = 0; token < kTokens; token += 16) {
      FragmentA b;
      load_matrices<false>(b, square_row(tile, token, 16 * step));
      Product::accumulate(sums[token / 8], a, {b[0], b[2]});
      Product::accumulate(sums[token / 8 + 1], a, {b[1], b[3]});
    }
  }

  DEVICE void advance_state(const Tiles& chunk, const typename Tiles::Values& weighted) {
    const float decay = decay_over(chunk.live, segment_.rate);
    UNROLL for (int value = 0; value < kDim; value += 16) {
      FragmentC terms[2] = {};
      UNROLL for (int step = 0; step < kTokens / 16; ++step) {
        FragmentA b;
        load_matrices<true>(b, square_row(chunk.keys(), 16 * step, value));
        Product::accumulate(terms[0], weighted[step], {b[0], b[1]});
        Product::accumulate(terms[1], weighted[step], {b[2], b[3]});
      }
      state_.advance(decay, terms, value / 8);
    }
  }

  // This lane's address for loading 16 values of 16 rows.
  static DEVICE const char* square_row(int tile, int first_row, int first_value) {
    return shared_at(tile + Rows::offset(lane_index() % 16, first_value + lane_index() / 16 * 8) +
                     first_row * kPanelRowBytes);
  }

  const LightningChunkParams& params_;
  const Segment& segment_;
  const int first_value_;
  State state_;
};

template <Format kFormat, int kDim>
__global__ void __launch_bounds__(2 * kPanelThreads, 1)
    portable(const __grid_constant__ LightningChunkParams params) {
  await_previous_kernel();
  allow_next_kernel();
  Segment segment;
  if (segment.find(params)) PortableBlock<kFormat, kDim>(params, segment).run();
}

}  // namespace turbo_fattn::lightning

using namespace turbo_fattn;
const void* turbo_fattn_lightning_portable_f16_64_kernel() {
  return (const void*)lightning::portable<kF16, 64>;
}
const void* turbo_fattn_lightning_portable_f16_128_kernel() {
  return (const void*)lightning::portable<kF16, 128>;
}
const void* turbo_fattn_lightning_portable_bf16_64_kernel() {
  return (const void*)lightning::portable<kBf16, 64>;
}
const void* turbo_fattn_lightning_portable_bf16_128_kernel() {
  return (const void*)lightning::portable<kBf16, 128>;
}
