// Chunked prefill on Hopper's warpgroup products.
//
// The first warpgroup keeps a ring of chunks filled, and scores each one ahead of the others. Each of those
// holds 64 rows of the state.
#include "lightning/chunk.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "ptx/warpgroup_fragments.cuh"
#endif

namespace turbo_fattn::lightning {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

class Ring {
 public:
  static constexpr int kSlots = kLightningHopperSlots;
  enum Event { kFilled, kScored, kUsed };

  explicit DEVICE Ring(const LightningChunkParams& params) : barriers_(params.barriers) {}

  DEVICE void prepare(int panels) const {
    if (threadIdx.x < kSlots) {
      init_barrier(barrier(kFilled, threadIdx.x), 1);
      init_barrier(barrier(kScored, threadIdx.x), kPanelThreads);
      init_barrier(barrier(kUsed, threadIdx.x), panels * kPanelThreads);
      fence_before_async_access();
    }
    __syncthreads();
  }

  DEVICE int barrier(Event event, uint32_t chunk) const {
    return barriers_ + 8 * (event * kSlots + chunk % kSlots);
  }
  DEVICE void signal(Event event, uint32_t chunk) const { arrive(barrier(event, chunk)); }
  DEVICE void await(Event event, uint32_t chunk) const {
    await_phase(barrier(event, chunk), chunk / kSlots % 2);
  }

 private:
  const int barriers_;
};

template <Format kFormat, int kDim>
class HopperBlock {
 public:
  DEVICE HopperBlock(const LightningChunkParams& params, const Segment& segment)
      : params_(params), segment_(segment), ring_(params), chunks_(Tiles::count(segment)) {}

  DEVICE void fill_and_score(int warp) const {
    for (int index = 0; index < Ring::kSlots; ++index) fill(warp, index);
    for (int index = 0; index < chunks_; ++index) {
      const Tiles chunk = chunk_at(index);
      if (threadIdx.x < kTokens) chunk.publish_value_weight(segment_.rate);
      if (!params_.summarises) {
        ring_.await(Ring::kFilled, index);
        if (chunk.live < kTokens) clear_tail(chunk);
        score(chunk, warp);
      }
      ring_.signal(Ring::kScored, index);
      if (index == 0) continue;
      // This also frees the place of the next chunk's scores.
      ring_.await(Ring::kUsed, index - 1);
      fill(warp, index - 1 + Ring::kSlots);
    }
  }

  template <bool kWritesOutput>
  DEVICE void advance_state(int first_value) const {
    State state(segment_.entry, first_value);
    for (int index = 0; index < chunks_; ++index) {
      const Tiles chunk = chunk_at(index);
      typename Tiles::Values values, weighted;
      typename State::Sums terms;
      if constexpr (kWritesOutput) {
        typename State::Packed packed;
        typename Tiles::Sums out;
        const RowUnits<kFormat> units = state.pack(packed);
        await_chunk(index);
        multiply<kTokens, false>(out, packed, chunk.queries(), false);
        chunk.load_values(values, weighted, first_value);
        await_products<0>();
        hold(out);
        chunk.weigh_state_term(out, units);
        hold(out);
        multiply<kTokens, false>(out, values, chunk.scores(), true);
        multiply<kDim, true>(terms, weighted, chunk.keys(), false);
        await_products<1>();
        hold(out);
        write(chunk, out, first_value);
      } else {
        await_chunk(index);
        chunk.load_values(values, weighted, first_value);
        multiply<kDim, true>(terms, weighted, chunk.keys(), false);
      }
      await_products<0>();
      hold(terms);
      ring_.signal(Ring::kUsed, index);
      state.advance(decay_over(chunk.live, segment_.rate), terms);
    }
    state.store(segment_.exit, first_value);
  }

 private:
  static constexpr int kTokens = kLightningHopperChunk;
  static constexpr int kScorerBarrier = 1, kPanelBarriers = 2;
  using Product = ProductOf<kFormat>;
  using Tiles = Chunk<kFormat, kDim, kTokens>;
  using Rows = typename Tiles::Rows;
  using State = StateRows<kFormat, kDim>;

  DEVICE Tiles chunk_at(uint32_t index) const {
    return Tiles(params_, segment_, index, index % Ring::kSlots, index % 2);
  }

  DEVICE void await_chunk(int index) const {
    ring_.await(Ring::kFilled, index);
    ring_.await(Ring::kScored, index);
  }

  DEVICE void fill(int warp, int index) const {
    if (warp != 0 || index >= chunks_ || !is_elected()) return;
    const Tiles chunk = chunk_at(index);
    const int barrier = ring_.barrier(Ring::kFilled, index);
    const auto copy = [&](int tile, const TensorMap& map, int first_value, int panels) {
      for (int panel = 0; panel < panels; ++panel) {
        copy_box(tile + panel * Rows::kPanelBytes, &map, first_value + panel * kPanelValues,
                 segment_.first_token + chunk.first, segment_.head, segment_.batch, barrier);
      }
    };
    // An earlier chunk's output was staged there.
    fence_before_async_access();
    arrive_expecting(barrier, params_.slot_bytes - (params_.summarises ? Rows::kBytes : 0));
    if (!params_.summarises) copy(chunk.queries(), params_.maps[0], 0, Rows::kPanels);
    copy(chunk.keys(), params_.maps[1], 0, Rows::kPanels);
    copy(chunk.values(), params_.maps[2], segment_.first_value, params_.panels);
  }

  // The rows of K and V after a sequence's last may hold anything, and zero times NaN is NaN.
  DEVICE void clear_tail(const Tiles& chunk) const {
    for (int panel = 0; panel < Rows::kPanels + params_.panels; ++panel) {
      uint4* words = shared_at<uint4>(chunk.keys() + panel * Rows::kPanelBytes);
      for (int word = 8 * chunk.live + threadIdx.x; word < 8 * kTokens; word += kPanelThreads)
        words[word] = {};
    }
    fence_before_async_access();
    sync_threads_on(kScorerBarrier, kPanelThreads);
  }

  DEVICE void score(const Tiles& chunk, int warp) const {
    const Operand queries(chunk.queries(), Rows::kPanelBytes), keys(chunk.keys(), Rows::kPanelBytes);
    typename Tiles::Sums dots;
    begin_products();
    multiply_rows<Product, kTokens, false>(dots, queries.at(0), keys.at(0));
    UNROLL for (int value = 16; value < kDim; value += 16) {
      multiply_rows<Product, kTokens, true>(dots, queries.at(Rows::offset(0, value)),
                                            keys.at(Rows::offset(0, value)));
    }
    commit_products();
    await_products<0>();
    hold(dots);
    chunk.publish_scores(dots, 16 * warp, segment_.rate, params_.call.scale);
    fence_before_async_access();
  }

  // Starts c = a tile', or if kTransposed c = a tile.
  template <int kColumns, bool kTransposed, int kSteps>
  static DEVICE void multiply(FragmentC* c, const FragmentA (&a)[kSteps], int tile, bool adds) {
    const Operand b(tile, Rows::kPanelBytes);
    begin_products();
    UNROLL for (int step = 0; step < kSteps; ++step) {
      const int offset = kTransposed ? Rows::offset(16 * step, 0) : Rows::offset(0, 16 * step);
      multiply_fragment<Product, kColumns, kTransposed>(c, a[step], b.at(offset), adds || step > 0);
    }
    commit_products();
  }

  DEVICE void write(const Tiles& chunk, const typename Tiles::Sums& out, int first_value) const {
    const int panel = first_value / kPanelValues;
    chunk.stage_output(out, first_value);
    sync_threads_on(kPanelBarriers + panel, kPanelThreads);
    chunk.write_output(params_.call.out, segment_, panel);
  }

  const LightningChunkParams& params_;
  const Segment& segment_;
  const Ring ring_;
  const int chunks_;
};

#endif

template <Format kFormat, int kDim>
__global__ void __launch_bounds__(3 * kPanelThreads, 1)
    hopper(const __grid_constant__ LightningChunkParams params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kEvenRegisters = 168, kStateRegisters = 208, kScorerWarps = kPanelThreads / 32;
  Ring(params).prepare(params.panels);
  await_previous_kernel();
  allow_next_kernel();
  Segment segment;
  if (!segment.find(params)) return;
  segment.tokens = uniform(segment.tokens);

  const HopperBlock<kFormat, kDim> block(params, segment);
  const int warp = warp_index();
  if (warp < kScorerWarps) {
    give_up_registers<3 * kEvenRegisters - 2 * kStateRegisters>();
    block.fill_and_score(warp);
  } else {
    take_registers<kStateRegisters>();
    const int first_value = 16 * (warp - kScorerWarps);
    if (params.summarises) {
      block.template advance_state<false>(first_value);
    } else {
      block.template advance_state<true>(first_value);
    }
  }
#endif
}

}  // namespace turbo_fattn::lightning

using namespace turbo_fattn;
const void* turbo_fattn_lightning_hopper_f16_64_kernel() { return (const void*)lightning::hopper<kF16, 64>; }
const void* turbo_fattn_lightning_hopper_f16_128_kernel() {
  return (const void*)lightning::hopper<kF16, 128>;
}
const void* turbo_fattn_lightning_hopper_bf16_64_kernel() {
  return (const void*)lightning::hopper<kBf16, 64>;
}
const void* turbo_fattn_lightning_hopper_bf16_128_kernel() {
  return (const void*)lightning::hopper<kBf16, 128>;
}
