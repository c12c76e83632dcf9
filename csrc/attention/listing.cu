// Lists the blocks of an attention launch, so that they get about the same number of keys whatever the
// sequences' lengths. One block does it: each warp tries a limit on a split's keys, and the best is listed.
#include "kv/paging.cuh"
#include "ptx/async.cuh"
#include "spec.cuh"

namespace turbo_fattn {

constexpr int kListThreads = 32 * kListWarps;

// What one sequence asks of this launch.
struct Demand {
  // With all its columns.
  WorkItem whole;
  // The most keys that one of its blocks of columns sees, and those blocks.
  uint32_t keys, blocks;
  int first_item, first_merge;

  DEVICE uint32_t splits(uint32_t limit) const { return max((keys + limit - 1) / limit, 1u); }
};

DEVICE bool are_starts_bad(const ListParams& params) {
  if (!params.query_starts) return false;
  bool is_bad = false;
#pragma unroll 1
  for (int index = threadIdx.x; index < params.count; index += kListThreads) {
    const int start = params.query_starts[index], end = params.query_starts[index + 1];
    is_bad |= start < 0 || start > end || end > params.call_tokens;
  }
  return __syncthreads_or(is_bad);
}

// With bad starts, the first sequence takes every token and a bad length.
DEVICE Demand demand_of(const ListParams& params, int index, bool starts_are_bad) {
  const SequenceTables& tables = params.sequences;
  int length = read_length(tables, index), start = 0, end = params.call_tokens;
  if (starts_are_bad) {
    length = kBadLength, end = index == 0 ? end : 0;
  } else if (params.query_starts) {
    start = params.query_starts[index], end = params.query_starts[index + 1];
  }
  const int queries = end - start;
  const bool is_served = queries >= params.least_queries && queries <= params.most_queries;
  const auto column_of = [&](int token) {
    return min(max(token - params.earlier_tokens, 0), params.tokens) * int(params.group.value);
  };
  Demand demand = {};
  demand.whole.batch = index;
  demand.whole.length = length;
  demand.whole.first_position =
      params.first_position +
      (tables.queries_are_last ? length - tables.call_keys + params.call_tokens - end : -start);
  demand.whole.first_column = column_of(start);
  demand.whole.columns = is_served ? column_of(end) - column_of(start) : 0;
  demand.keys = min(uint32_t(max(length, 0)), uint32_t(params.window) + queries);
  demand.blocks = divide(demand.whole.columns + params.block_columns.value - 1, params.block_columns);
  return demand;
}

// Limits that fill the GPU once or twice, with more and more slack for rounding. The last always fits.
DEVICE uint32_t candidate_limit(const ListParams& params, float share, int candidate) {
  constexpr int kSlacks = kListWarps / kListWaves;
  if (candidate == kListWarps - 1) return params.longest_split;
  const int slack = candidate % kSlacks, waves = 1 + candidate / kSlacks;
  const float limit = ceilf(share * (1 + 0.02f * slack * slack) / waves);
  return min(max(__float2uint_rz(limit), uint32_t(params.shortest_split)), uint32_t(params.longest_split));
}

// The work that a limit makes.
struct Tally {
  uint32_t items = 0, partials = 0, longest = 0;

  DEVICE void add(const Demand& demand, uint32_t limit) {
    const uint32_t splits = demand.splits(limit);
    items += demand.blocks * splits;
    partials += splits > 1 ? demand.whole.columns * splits : 0;
    longest = max(longest, demand.blocks ? __float2uint_rz(__fdividef(demand.keys, splits)) : 0);
  }

  // A bound on the time, in keys, that holds in whatever order the blocks start. The whole warp must call.
  DEVICE float time(const ListParams& params, float share) const {
    const auto total = [](uint32_t part) {
      return reduce_lanes<1, 32>(part, [](auto a, auto b) { return a + b; });
    };
    const uint32_t all_items = total(items), all_partials = total(partials);
    const float waves = __fdividef(all_items * float(params.head_blocks) - 0.5f, params.resident_blocks);
    const float block = max_lanes<1, 32>(longest) + params.overhead_keys;
    const bool fits =
        all_items <= uint32_t(params.item_room) && all_partials <= uint32_t(params.partial_room);
    return fits ? fminf(ceilf(waves) * block, share + waves * params.overhead_keys + block) : INFINITY;
  }
};

// Writes one of `sharers` shares of a sequence's items and merges.
DEVICE void write_items(const ListParams& params, const Demand& demand, int sharer, int sharers) {
  const WorkItem& whole = demand.whole;
  WorkItem item = whole;
#pragma unroll 1
  for (uint32_t index = sharer; index < demand.blocks * whole.splits; index += sharers) {
    // The last queries see the most keys, so they start first.
    const int earlier = (demand.blocks - 1 - index / whole.splits) * params.block_columns.value;
    item.split = index % whole.splits;
    item.first_column = whole.first_column + earlier;
    item.columns = min(int(params.block_columns.value), whole.columns - earlier);
    params.items[demand.first_item + index] = item;
  }
  const int tokens = whole.splits > 1 ? divide(whole.columns, params.group) : 0;
#pragma unroll 1
  for (int token = sharer; token < tokens; token += sharers) {
    item = whole;
    item.first_column += token * params.group.value;
    params.merges[demand.first_merge + token] = item;
  }
}

// Sequences pass through shared memory a batch at a time. The only one just stays there.
class Demands {
 public:
  DEVICE Demands(const ListParams& params, Demand* staged) : params_(params), staged_(staged) {}

  DEVICE bool fit_one_batch() const { return params_.count <= kListThreads; }
  DEVICE Demand& operator[](int index) const { return staged_[index]; }

  // Reads the first batch, and returns whether it asks for other work than before.
  DEVICE bool refresh() {
    starts_are_bad_ = are_starts_bad(params_);
    bool changed = false;
    if (threadIdx.x < params_.count) {
      const Demand fresh = demand_of(params_, threadIdx.x, starts_are_bad_);
      changed = fresh.keys != keys_ || fresh.whole.columns != columns_;
      staged_[threadIdx.x] = fresh, keys_ = fresh.keys, columns_ = fresh.whole.columns;
    }
    return __syncthreads_or(changed);
  }

  // Calls `visit` with the size of each batch.
  template <class Visit>
  DEVICE void for_each_batch(Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < params_.count; first += kListThreads) {
      const int count = min(kListThreads, params_.count - first);
      if (!fit_one_batch()) {
        __syncthreads();
        if (threadIdx.x < count)
          staged_[threadIdx.x] = demand_of(params_, first + threadIdx.x, starts_are_bad_);
        __syncthreads();
      }
      visit(count);
    }
  }

 private:
  const ListParams& params_;
  Demand* staged_;
  bool starts_are_bad_ = false;
  uint32_t keys_ = 0;
  int columns_ = -1;
};

// The limit on a split's keys that finishes soonest.
DEVICE uint32_t best_limit(const ListParams& params, const Demands& demands) {
  __shared__ float warp_keys[kListWarps], times[kListWarps];
  const int warp = warp_index(), lane = lane_index();
  float keys = 0;
  demands.for_each_batch([&](int count) {
    if (threadIdx.x < count) keys += float(demands[threadIdx.x].keys) * demands[threadIdx.x].blocks;
  });
  keys = sum_lanes<1, 32>(keys);
  if (lane == 0) warp_keys[warp] = keys;
  __syncthreads();

  const float share =
      sum_lanes<1, kListWarps>(warp_keys[lane % kListWarps]) * params.head_blocks / params.resident_blocks;
  Tally tally;
  const uint32_t tried = candidate_limit(params, share, warp);
  demands.for_each_batch([&](int count) {
#pragma unroll 2
    for (int index = lane; index < count; index += 32) tally.add(demands[index], tried);
  });
  const float time = tally.time(params, share);
  if (lane == 0) times[warp] = time;
  __syncthreads();

  const float own_time = times[lane % kListWarps], least_time = -max_lanes<1, kListWarps>(-own_time);
  const int best = (31 - __clz(__ballot_sync(kAllLanes, own_time == least_time))) % kListWarps;
  return candidate_limit(params, share, best);
}

__global__ void __launch_bounds__(kListThreads) list_blocks(const __grid_constant__ ListParams params) {
  __shared__ Demand staged[kListThreads];
  __shared__ int item_count, merge_count, partial_count;
  const int thread = threadIdx.x;
  if (thread == 0) item_count = merge_count = partial_count = 0;
  allow_next_kernel();

  // The previous kernel seldom changes the lengths, so the choice is first made while it runs.
  Demands demands(params, staged);
  uint32_t limit = 0;
#pragma unroll 1
  for (int is_final = !(kStartsEarly && demands.fit_one_batch()); is_final < 2; ++is_final) {
    if (is_final) await_previous_kernel();
    if (demands.refresh()) limit = best_limit(params, demands);
  }
  demands.for_each_batch([&](int count) {
    // The order of the list varies from run to run, but no result depends on it.
    if (thread < count) {
      Demand& demand = demands[thread];
      const int splits = params.forced_splits ? params.forced_splits : demand.splits(limit);
      const int split_columns = splits > 1 ? demand.whole.columns : 0;
      const uint32_t earlier = atomicAdd(&partial_count, split_columns * splits);
      demand.whole.splits = splits;
      demand.whole.first_partial =
          (earlier - uint32_t(demand.whole.first_column) * splits) * params.column_runs;
      demand.first_item = atomicAdd(&item_count, demand.blocks * splits);
      demand.first_merge = atomicAdd(&merge_count, divide(split_columns, params.group));
    }
    __syncthreads();
    const int sharer_bits = 31 - __clz(kListThreads / count);
    if (thread >> sharer_bits < count) {
      write_items(params, demands[thread >> sharer_bits], thread & ((1 << sharer_bits) - 1),
                  1 << sharer_bits);
    }
  });
#pragma unroll 1
  for (int index = item_count + thread; index < params.item_room; index += kListThreads)
    params.items[index] = {};
#pragma unroll 1
  for (int index = merge_count + thread; index < params.merge_room; index += kListThreads)
    params.merges[index] = {};
}

}  // namespace turbo_fattn

const void* turbo_fattn_list_kernel() { return reinterpret_cast<const void*>(turbo_fattn::list_blocks); }
