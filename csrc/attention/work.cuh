// Which queries and keys a thread block serves.
#pragma once

#include "kv/paging.cuh"
#include "kv/plain.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

struct QueryRow {
  int batch, query, head;

  // The address of value `first` of this row of a plain tensor.
  DEVICE char* in(const RowTensor& tensor, int first) const {
    return row_at(tensor, batch, query, head) + first * value_bytes(tensor.format);
  }
};

// The query rows that read one KV head are its columns: first by query head, then by query token. Ragged
// sequences each have a range of them.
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

// What a launch knows about one batch entry.
struct Sequence {
  // In the whole call, and in this launch.
  int length, keys;
  // That of Q's first token, even if another sequence has it.
  int first_position;
  // The workspace's entries for each column, and where those of Q's first column would start.
  int entries;
  uint32_t first_partial;

  DEVICE void take(const WorkItem& item) {
    length = item.length, keys = max(length, 0);
    first_position = item.first_position, entries = item.splits, first_partial = item.first_partial;
  }

  DEVICE void take(const AttentionParams& params, int batch, int whole_length) {
    const SequenceTables& tables = params.sequences;
    length = whole_length;
    const int stored = tables.stored_end ? min(length, *tables.stored_end) : length;
    keys = min(max(stored - tables.earlier_keys, 0), tables.launch_keys);
    first_position = params.first_position + (tables.queries_are_last ? length - tables.call_keys : 0);
    entries = params.entries, first_partial = batch * params.batch_partials;
  }

  // The keys that `causal` and `window` leave visible to a query.
  DEVICE KeyRange visible_keys(const AttentionParams& params, int query) const {
    const int after = first_position + query + 1;
    return {min(max(after, params.window) - params.window, keys), min(max(after, params.least_end), keys)};
  }
};

// A block's work comes from its index, or from a list that an earlier kernel made from the lengths.
//
// Splits take key tiles in turn, not in ranges, so that they stay balanced when a long range is hidden.
struct BlockWork : Sequence {
  int batch, split, entry;
  int first_head, heads;
  // A block past the end of the list has no columns, and must return.
  int first_column, columns;
  int first_query, last_query;
  int first_key, key_stride, tiles;

  // With lengths in memory it waits for the previous kernel, unless it `guesses`. Then `settle` must follow
  // the wait.
  DEVICE BlockWork(const AttentionParams& params, int block_heads, int block_columns, int tile_keys,
                   bool guesses = false) {
    if (params.sequences.lengths && !guesses) await_previous_kernel();
    int index = blockIdx.x;
    first_head = take_coordinate(index, params.head_blocks) * block_heads;
    heads = min(block_heads, int(params.kv_heads.value) - first_head);
    if (params.items) {
      const WorkItem item = params.items[index];
      take(item);
      batch = item.batch, first_column = item.first_column, columns = item.columns, split = item.split;
      key_stride = item.splits * tile_keys;
    } else {
      // The last queries see the most keys, so they start first.
      first_column =
          (params.column_blocks.value - 1 - take_coordinate(index, params.column_blocks)) * block_columns;
      columns = min(block_columns, int(params.columns.value) - first_column);
      split = take_coordinate(index, params.splits);
      batch = index;
      key_stride = params.splits.value * tile_keys;
      take(params, batch, read_length(params.sequences, batch));
    }
    entry = params.first_entry + split;
    first_query = divide(first_column, params.group);
    last_query = divide(first_column + columns - 1, params.group);
    count_tiles(params, tile_keys);
  }

  // Whether only the number of tiles depends on the length, so that a block can set itself up on a guess.
  static DEVICE bool can_guess(const AttentionParams& params) {
    return kStartsEarly && params.sequences.lengths && !params.items && !params.mask.data &&
           params.window == INT32_MAX;
  }

  // Returns whether the guess was wrong.
  DEVICE bool settle(const AttentionParams& params, int tile_keys) {
    const int guessed_length = length, guessed_keys = keys;
    take(params, batch, read_length(params.sequences, batch));
    if (length == guessed_length && keys == guessed_keys) return false;
    count_tiles(params, tile_keys);
    return true;
  }

  DEVICE KeyRange visible_span(const AttentionParams& params) const {
    return {visible_keys(params, first_query).start, visible_keys(params, last_query).end};
  }

  DEVICE int first_key_of(int tile) const { return first_key + tile * key_stride; }

  DEVICE Pages pages(const AttentionParams& params) const { return {params.sequences, batch}; }

 private:
  DEVICE void count_tiles(const AttentionParams& params, int tile_keys) {
    const auto [start, end] = visible_span(params);
    first_key = (uint32_t(start) / tile_keys + split) * tile_keys;
    const uint32_t later_tiles = uint32_t(end - 1 - first_key) / tile_keys;
    tiles = first_key >= end
                ? 0
                : 1 + (params.items ? later_tiles / entries : divide(later_tiles, params.splits));
  }
};

}  // namespace turbo_fattn
