// Which queries and keys a thread block serves.
#pragma once

#include "kv/plain.cuh"

namespace turbo_fattn {

struct QueryRow {
  int batch, query, head;

  // The address of value `first` of this row of a plain tensor.
  DEVICE char* in(const RowTensor& tensor, int first) const {
    return row_at(tensor, batch, query, head) + first * value_bytes(tensor.format);
  }
};

// The query rows that read one KV head are its columns: first by query head, then by query token.
struct Column {
  int batch, kv_head, index;

  DEVICE QueryRow row(const AttentionParams& params) const {
    int query = index;
    const int head = kv_head * params.group.value + take_coordinate(query, params.group);
    return {batch, query, head};
  }
};

struct KeyRange {
  int start, end;
};

// The keys that `causal` and `window` leave visible to a query.
DEVICE KeyRange visible_keys(const AttentionParams& params, int query) {
  const auto clamp = [&](int key) { return min(max(key, 0), params.keys); };
  return {clamp(query + params.visible_start), clamp(query + params.visible_end)};
}

// Splits take key tiles in turn, not in ranges, so that they stay balanced when a long range is hidden.
struct BlockWork {
  int batch, entry;
  int first_head, heads;
  int first_column, columns;
  int first_query, last_query;
  int first_key, key_stride, tiles;

  DEVICE BlockWork(const AttentionParams& params, int block_heads, int block_columns, int tile_keys) {
    int index = blockIdx.x;
    first_head = take_coordinate(index, params.head_blocks) * block_heads;
    // The last queries see the most keys, so they start first.
    first_column =
        (params.column_blocks.value - 1 - take_coordinate(index, params.column_blocks)) * block_columns;
    const int split = take_coordinate(index, params.splits);
    entry = params.first_entry + split;
    batch = index;
    heads = min(block_heads, int(params.kv_heads.value) - first_head);
    columns = min(block_columns, int(params.columns.value) - first_column);
    first_query = divide(first_column, params.group);
    last_query = divide(first_column + columns - 1, params.group);

    const int first_tile = visible_keys(params, first_query).start / tile_keys + split;
    const int end_tile = (visible_keys(params, last_query).end + tile_keys - 1) / tile_keys;
    first_key = first_tile * tile_keys;
    key_stride = params.splits.value * tile_keys;
    tiles = first_tile < end_tile ? divide(end_tile - 1 - first_tile, params.splits) + 1 : 0;
  }

  DEVICE int first_key_of(int tile) const { return first_key + tile * key_stride; }
};

}  // namespace turbo_fattn
