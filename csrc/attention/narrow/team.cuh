// A warp's place in its block. A team's warps share key tiles, and each has its own head and columns.
#pragma once

#include "attention/work.cuh"
#include "spec.cuh"

namespace turbo_fattn {

struct WarpRole {
  int team, member;
  // Counted from the block's first. A warp past the last head or column has no columns: it keeps in step with
  // its team, and its results are dropped.
  int head, first_column, columns;

  DEVICE WarpRole(const NarrowParams& params, const BlockWork& work, int warp_columns, int warp) {
    team = warp;
    member = take_coordinate(team, params.team_warps);
    head = member;
    first_column = take_coordinate(head, params.column_groups) * warp_columns;
    columns = head < work.heads ? min(warp_columns, max(work.columns - first_column, 0)) : 0;
    head = min(head, work.heads - 1);
  }

  // Columns past the block's last repeat it.
  DEVICE Column column(const BlockWork& work, int index) const {
    return {work.batch, work.first_head + head,
            work.first_column + min(first_column + index, work.columns - 1)};
  }
};

// The block's query rows are numbered by head, then by column.
struct BlockRow {
  Column column;
  // The member of each team that serves it, and its place among that warp's columns.
  int member, place;
  bool live;

  DEVICE BlockRow(const NarrowParams& params, const BlockWork& work, int warp_columns, int row) {
    const int index = take_coordinate(row, params.block_columns);
    live = row < work.heads && index < work.columns;
    column = {work.batch, work.first_head + (live ? row : 0), work.first_column + (live ? index : 0)};
    member = live ? row * params.column_groups.value + index / warp_columns : 0;
    place = live ? index % warp_columns : 0;
  }
};

}  // namespace turbo_fattn
