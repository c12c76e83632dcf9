// Attention for many queries on Hopper's warpgroup products, over plain or quantised rows.
//
// Of three warpgroups, one or two hold 64 query rows each and the others fill the tiles. A tile's scores are
// computed while the last tile's values are summed, and two warpgroups take turns at the tensor cores, so
// that one's softmax hides behind the other's products.
#pragma once

#include "attention/wide/rows.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention/wide/filler.cuh"
#include "ptx/warpgroup.cuh"
#endif

namespace turbo_fattn {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <Format kKey, Format kValue, int kDim, int kKeys>
class RowGroup {
 public:
  static constexpr int kRows = 16 * kGroupWarps, kThreads = 32 * kGroupWarps;
  using Queries = QueryTiles<kKey, kDim, kRows>;

  DEVICE RowGroup(const WideParams& params, const BlockWork& work, int warp, float starting_sum)
      : params_(params),
        warp_(warp),
        cursor_{params},
        rows_(params, work, 16 * warp, tile_unit(params.attention.k, params.sides[0]), starting_sum) {}

  DEVICE void run(const TileSchedule<kKeys>& schedule, int tiles) {
    if (tiles > 0) attend(schedule, tiles);
    rows_.write(tile_unit(params_.attention.v, params_.sides[1]));
  }

 private:
  using Keys = Tile<kKeys, kDim>;
  using Rows = QueryRows<kValue, kDim, kKeys>;
  using Cursor = RingCursor<Keys>;
  using KeyTile = typename TileSchedule<kKeys>::Tile;
  static constexpr int kTurnBarriers = 1;

  DEVICE void attend(const TileSchedule<kKeys>& schedule, int tiles) {
    const auto tile_at = [&](int index) {
      const KeyTile tile = schedule[index];
      return KeyTile{tile.first_key, static_cast<bool>(uniform(tile.needs_mask))};
    };
    typename Rows::Weights weights;
    KeyTile tile = tile_at(0);
    {
      typename Rows::Dots dots;
      const Cursor keys = acquire();
      score(dots, keys);
      const float run_score = rows_.load_run_score(tile.first_key);
      await_products<0>();
      hold(dots);
      release(keys);
      rows_.weigh(dots, tile.first_key, tile.needs_mask, run_score);
      Rows::pack(weights, dots);
    }
    if (tiles > 1 && warp_ >= kGroupWarps) end_turn();

    for (int index = 1; index < tiles; ++index) {
      typename Rows::Dots dots;
      const Cursor keys = acquire();
      await_turn();
      score(dots, keys);
      const Cursor values = acquire();
      sum(weights, values);
      if (index + 1 < tiles || warp_ < kGroupWarps) end_turn();
      check(values, tile);
      tile = tile_at(index);
      const float run_score = rows_.load_run_score(tile.first_key);

      await_products<1>();
      hold(dots);
      release(keys);
      rows_.weigh(dots, tile.first_key, tile.needs_mask, run_score);
      await_products<0>();
      hold(rows_.sums);
      release(values);
      rows_.rescale();
      Rows::pack(weights, dots);
    }

    const Cursor values = acquire();
    sum(weights, values);
    check(values, tile);
    await_products<0>();
    hold(rows_.sums);
  }

  DEVICE Cursor acquire() {
    const Cursor acquired = cursor_;
    await_phase(acquired.full(), acquired.parity);
    cursor_.advance(1);
    return acquired;
  }

  static DEVICE void release(const Cursor& cursor) { arrive(cursor.empty()); }

  DEVICE void await_turn() const {
    if (params_.row_warps > kGroupWarps) sync_threads_on(kTurnBarriers + warp_ / kGroupWarps, 2 * kThreads);
  }
  DEVICE void end_turn() const {
    if (params_.row_warps > kGroupWarps) pass_barrier(kTurnBarriers + 1 - warp_ / kGroupWarps, 2 * kThreads);
  }

  DEVICE void score(typename Rows::Dots& dots, const Cursor& cursor) const {
    // Made afresh, since the compiler would otherwise keep every step's descriptor in registers.
    const Operand queries(uniform(Queries{params_}.tile_of(16 * warp_)), Queries::Rows::kPanelBytes);
    const Operand keys(cursor.tile(), Keys::kPanelBytes);
    begin_products();
    multiply_rows<ProductOf<kKey>, kKeys, false>(dots, queries.at(0), keys.at(0));
    UNROLL for (int value = 16; value < kDim; value += 16) {
      multiply_rows<ProductOf<kKey>, kKeys, true>(dots, queries.at(Queries::Rows::offset(0, value)),
                                                  keys.at(Keys::offset(0, value)));
    }
    commit_products();
  }

  DEVICE void sum(const typename Rows::Weights& weights, const Cursor& cursor) {
    constexpr int kWidth = kDim < kRun ? kDim : kRun;
    const Operand values(cursor.tile(), Keys::kPanelBytes);
    hold(rows_.sums);
    begin_products();
    UNROLL for (int key = 0; key < kKeys; key += 16) {
      UNROLL for (int value = 0; value < kDim; value += kWidth) {
        add_weighted_rows<ProductOf<kValue>, kWidth>(rows_.sums + value / 8, weights[key / 16],
                                                     values.at(Keys::offset(key, value)));
      }
    }
    commit_products();
  }

  DEVICE void check(const Cursor& values, const KeyTile& tile) {
    if (tile.needs_mask) rows_.poison(values.bad_rows(), kKeys / kGroupWarps, tile.first_key);
  }

  const WideParams& params_;
  const int warp_;
  Cursor cursor_;
  Rows rows_;
};

#endif

template <Format kKey, Format kValue, int kDim, int kKeys>
__global__ void __launch_bounds__(32 * kHopperWarps, 1)
    attend_hopper(const __grid_constant__ WideParams params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kEvenRegisters = 168, kRowRegisters = 216;
  using Group = RowGroup<kKey, kValue, kDim, kKeys>;
  const AttentionParams& attention = params.attention;
  const int warp = warp_index();
  const BlockWork work(attention, 1, 16 * params.row_warps, kKeys);
  if (work.columns == 0) return;
  TileSchedule<kKeys> schedule(attention, params.lists, work, 0);
  TileFiller<kKey, kValue, kDim, kKeys> filler(params, work, warp - params.row_warps);
  auto stager = query_stager<kDim>(attention, work, 16 * params.row_warps, warp);
  if (attention.mask.data) schedule.prepare();
  filler.prepare();
  __syncthreads();
  await_previous_kernel();
  allow_next_kernel();
  stager.load();
  const FaultCheck<kKeys> faults(attention, work);
  filler.start();
  const bool saw_hidden = attention.mask.data && schedule.summarise();
  stager.finish(typename Group::Queries{params});
  fence_before_async_access();
  const float starting_sum = schedule.conclude(saw_hidden, faults, warp == 0);

  const int tiles = uniform(schedule.size());
  if (warp >= params.row_warps) {
    give_up_registers<3 * kEvenRegisters - 2 * kRowRegisters>();
    filler.run(schedule, tiles);
  } else {
    take_registers<kRowRegisters>();
    Group(params, work, warp, starting_sum).run(schedule, tiles);
  }
#endif
}

}  // namespace turbo_fattn
