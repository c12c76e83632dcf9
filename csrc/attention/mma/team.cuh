// A warp's place in its block. A team's warps share key tiles, and each has its own head and columns.
#pragma once

#include "attention/work.cuh"
#include "spec.cuh"

namespace turbo_fattn {

struct WarpRole {
  int team, member;
  // Counted from the block's first. `columns` is not positive for a warp past the last head or column.
  int head, first_column, columns;

  DEVICE WarpRole(const MmaParams& params, const BlockWork& work, int warp_columns, int warp) {
    team = warp;
    member = take_coordinate(team, params.team_warps);
    head = member;
    first_column = take_coordinate(head, params.column_groups) * warp_columns;
    columns = head < work.heads ? min(warp_columns, work.columns - first_column) : 0;
  }
};

}  // namespace turbo_fattn
