// Attention for many queries over f16 or bf16 rows, on any tensor cores.
//
// Every warp holds kGroups groups of 16 query rows, and copies its share of each tile. V arrives while K is
// scored, and the next K while V is summed.
#pragma once

#include "attention/schedule.cuh"
#include "attention/wide/rows.cuh"

namespace turbo_fattn {

// Copies a warp's `rows` rows of a tile, kBatch at a time. More than 4 must all be keys of one page.
// Keys and values past the tensor's ends are zero.
template <class Rows, int kBatch>
DEVICE void copy_batches(int tile, const RowTensor& tensor, const BlockWork& work, const Pages& pages,
                         int first_key, int first_row, int rows) {
  // Hoisted out of the key loop, the addresses would hold too many registers.
  int lane = lane_index();
  pin(lane);
  const int value = lane % 8 * 8;
#pragma unroll 1
  for (int done = 0; done < rows; done += kBatch) {
    const int row = first_row + done + lane / 8, destination = tile + Rows::offset(row, value);
    const char* source = pages.row(tensor, first_key + row, work.first_head) + 2 * value;
    const bool is_key = kBatch > 4 || first_key + row < work.keys;
    UNROLL for (int later = 0; later < kBatch; later += 4, source += 4 * tensor.token_stride) {
      UNROLL for (int panel = 0; panel < Rows::kPanels; ++panel) {
        copy_async_or_zero(
            (destination ^ later % 8 * 16) + later * kPanelRowBytes + panel * Rows::kPanelBytes,
            source + panel * kPanelRowBytes, is_key && value + panel * kPanelValues < tensor.dim);
      }
    }
  }
}

template <class Rows, int kBatch>
DEVICE void copy_rows(int tile, const RowTensor& tensor, const BlockWork& work, const Pages& pages,
                      int first_key, int first_row, int rows) {
  const bool is_regular =
      rows >= kBatch && uint32_t(tensor.page_mask) >= kBatch - 1 && first_key + first_row + rows <= work.keys;
  if (__builtin_expect(is_regular, true)) {
    copy_batches<Rows, kBatch>(tile, tensor, work, pages, first_key, first_row, rows);
  } else {
    copy_batches<Rows, 4>(tile, tensor, work, pages, first_key, first_row, rows);
  }
  commit_copies();
}

// Where a lane points ldmatrix, for 16 rows by 16 values of a tile.
template <class Rows>
class MatrixLoader {
 public:
  // The four matrices are the top and bottom of the left half and then of the right, or else go by rows.
  DEVICE MatrixLoader(int tile, bool by_rows) {
    const int upper = lane_index() / 16, odd = lane_index() / 8 % 2;
    lane_offset_ =
        tile + Rows::offset(lane_index() % 8 + 8 * (by_rows ? upper : odd), 8 * (by_rows ? odd : upper));
  }

  template <bool kTransposed>
  DEVICE void load(FragmentA& fragment, int row, int value) const {
    const int in_panel = lane_offset_ ^ value % kPanelValues * 2;
    load_matrices<kTransposed>(
        fragment, shared_at(in_panel + value / kPanelValues * Rows::kPanelBytes + row * kPanelRowBytes));
  }

 private:
  int lane_offset_;
};

template <Format kKey, Format kValue, int kDim, int kKeys, int kGroups>
__global__ void __maxnreg__(255) attend_portable(const __grid_constant__ WideParams params) {
  constexpr int kWarpRows = 16 * kGroups;
  using Queries = QueryTiles<kKey, kDim, kWarpRows>;
  using Keys = Tile<kKeys, kDim>;
  using Rows = QueryRows<kValue, kDim, kKeys>;
  const AttentionParams& attention = params.attention;
  const int warp = warp_index(), first_row = warp * kWarpRows;
  const BlockWork work(attention, 1, params.row_warps * kWarpRows, kKeys);
  if (work.columns == 0) return;
  const int key_tile = params.tiles, value_tile = key_tile + Keys::kBytes, share = kKeys / params.row_warps;
  const auto fetch = [&](int tile, const RowTensor& tensor, int first_key) {
    copy_rows<Keys, kKeys / 4>(tile, tensor, work, work.pages(attention), first_key, warp * share, share);
  };

  TileSchedule<kKeys> schedule(attention, params.lists, work, 0);
  auto stager = query_stager<kDim>(attention, work, params.row_warps * kWarpRows, warp);
  schedule.prepare();
  __syncthreads();
  await_previous_kernel();
  allow_next_kernel();
  stager.load();
  const FaultCheck<kKeys> faults(attention, work);
  if (work.tiles > 0) fetch(key_tile, attention.k, work.first_key);
  const bool saw_hidden = schedule.summarise();
  const Queries queries{params};
  stager.finish(queries);
  const float starting_sum = schedule.conclude(saw_hidden, faults, warp == 0);

  const auto rows_at = [&](int group) {
    return Rows(params, work, first_row + 16 * (group % kGroups), params.sides[0].unit, starting_sum);
  };
  Rows rows[2] = {rows_at(0), rows_at(1)};
  const MatrixLoader<typename Queries::Rows> query_loader(queries.tile_of(first_row), false);
  const MatrixLoader<Keys> key_loader(key_tile, true), value_loader(value_tile, false);
  uint32_t* bad_rows = shared_at<uint32_t>(params.bad_rows);
  const int tiles = uniform(schedule.size());
  for (int index = 0; index < tiles; ++index) {
    const auto [first_key, needs_mask] = schedule[index];
    const bool masked = uniform(needs_mask);
    await_copies<0>();
    __syncthreads();
    fetch(value_tile, attention.v, first_key);

    typename Rows::Dots dots[kGroups] = {};
    UNROLL for (int value = 0; value < kDim; value += 16) {
      FragmentA query[kGroups], key;
      UNROLL for (int group = 0; group < kGroups; ++group)
          query_loader.template load<false>(query[group], 16 * group, value);
      UNROLL for (int row = 0; row < kKeys; row += 16) {
        key_loader.template load<false>(key, row, value);
        UNROLL for (int group = 0; group < kGroups; ++group) {
          ProductOf<kKey>::accumulate(dots[group][row / 8], query[group], {key[0], key[1]});
          ProductOf<kKey>::accumulate(dots[group][row / 8 + 1], query[group], {key[2], key[3]});
        }
      }
    }

    float run_scores[kGroups];
    UNROLL for (int group = 0; group < kGroups; ++group) run_scores[group] =
        rows[group].load_run_score(first_key);
    await_copies<0>();
    if (masked) {
      __syncwarp();
      const uint32_t bits = Keys::template make_finite<kValue>(value_tile, warp * share, share);
      if (lane_index() == 0) bad_rows[warp] = bits;
    }
    __syncthreads();
    if (index + 1 < tiles) fetch(key_tile, attention.k, schedule[index + 1].first_key);

    typename Rows::Weights weights[kGroups];
    UNROLL for (int group = 0; group < kGroups; ++group) {
      rows[group].weigh(dots[group], first_key, masked, run_scores[group]);
      rows[group].rescale();
      Rows::pack(weights[group], dots[group]);
      if (masked) rows[group].poison(bad_rows, share, first_key);
    }
    UNROLL for (int row = 0; row < kKeys; row += 16) {
      UNROLL for (int value = 0; value < kDim; value += 16) {
        FragmentA values;
        value_loader.template load<true>(values, row, value);
        UNROLL for (int group = 0; group < kGroups; ++group) {
          ProductOf<kValue>::accumulate(rows[group].sums[value / 8], weights[group][row / 16],
                                        {values[0], values[1]});
          ProductOf<kValue>::accumulate(rows[group].sums[value / 8 + 1], weights[group][row / 16],
                                        {values[2], values[3]});
        }
      }
    }
  }

  UNROLL for (int group = 0; group < kGroups; ++group) rows[group].write(params.sides[1].unit);
}

}  // namespace turbo_fattn
