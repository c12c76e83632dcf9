// Turns a run of a partial result into output, or leaves it in the workspace for the merge kernel.
#pragma once

#include "attention/mask.cuh"
#include "kv/rotation.cuh"

namespace turbo_fattn {

// In base e. The scores were raised by `bias`, which can be so large that it would round the sink away.
DEVICE float log_sum_exp(const Softmax& softmax, float bias, float sink) {
  const float keys = (softmax.reference - bias + fast_log2(softmax.sum)) * (1 / kLog2E),
              larger = fmaxf(keys, sink);
  return larger == -INFINITY ? keys : larger + __logf(__expf(keys - larger) + __expf(sink - larger));
}

// `result` covers every key. This lane's values start at `first`, and go to `address`. The whole warp must
// call, and a lane with nothing to write passes a `first` past the row's end.
template <int kCount, int kAdjacent>
DEVICE void write_output(const AttentionParams& params, const Sequence& sequence, const QueryRow& row,
                         char* address, int first, Partial<kCount, kAdjacent> result) {
  float total = result.softmax.sum, factor = 1;
  if (params.sinks || params.log_sum_exp.data) {
    const float bias = spared_bias(params, sequence, row),
                sink = params.sinks ? params.sinks[row.head] : -INFINITY;
    if (params.log_sum_exp.data && first == 0) {
      *reinterpret_cast<float*>(row.in(params.log_sum_exp, 0)) = log_sum_exp(result.softmax, bias, sink);
    }
    const float sink_score = fmaf(sink, kLog2E, bias);
    factor = result.softmax.raise_to(sink_score);
    total = result.softmax.sum + result.softmax.weight(sink_score);
  }
  if (params.unrotate_output) unrotate<kCount, kAdjacent>(result.values);
  factor = total == 0 ? 0 : __fdividef(factor, total);
  // Adding zero clears the sign that the rotation gives a zero.
  UNROLL for (int i = 0; i < kCount; ++i) result.values[i] = fmaf(result.values[i], factor, 0);
  store_plain<kAdjacent>(params.out, address, first, result.values);
}

// The workspace is indexed by [sequence][column][KV head][run][entry]. The paths that work in f16 store f16
// values.
template <Format kStored>
struct RunPartials {
  static constexpr int kValueBytes = FormatSpec<kStored>::kBlockBytes, kRunBytes = kRun * kValueBytes;

  // The softmax's reference and sum, and the unit that the values count in.
  float4* states;
  char* values;

  DEVICE RunPartials(const AttentionParams& params, const Sequence& sequence, const Column& column, int first,
                     int entry) {
    const uint32_t run =
        (column.index * params.kv_heads.value + column.kv_head) * params.value_runs + first / kRun;
    const size_t index = sequence.first_partial + run * sequence.entries + entry;
    states = static_cast<float4*>(params.partial_states) + index;
    values = static_cast<char*>(params.partial_values) + index * kRunBytes + first % kRun * kValueBytes;
  }

  // A row of `joined` has the values of each run and entry, and then their states.
  DEVICE RunPartials(const AttentionParams& params, const QueryRow& row, int first, int entry) {
    char* start = row.in(params.joined, 0);
    const int index = first / kRun * params.joined_entries + entry;
    states = reinterpret_cast<float4*>(start + params.value_runs * params.joined_entries * kRunBytes) + index;
    values = start + index * kRunBytes + first % kRun * kValueBytes;
  }
};

// Four lanes that took turns at pairs exchange them, to take turns at four pairs and store whole sectors.
template <int kCount>
DEVICE void gather_pairs(uint32_t (&pairs)[kCount]) {
  UNROLL for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = lane_index() & bit;
    UNROLL for (int i = 0; i < kCount; ++i) {
      if (i & bit) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? pairs[i] : pairs[i + bit], bit);
      pairs[i] = upper ? received : pairs[i];
      pairs[i + bit] = upper ? pairs[i + bit] : received;
    }
  }
}

// `result` has a column's values from `first` on, over the keys of one split. The whole warp must call.
template <Format kStored, int kCount, int kAdjacent>
DEVICE void write_result(const AttentionParams& params, const BlockWork& work, const Column& column,
                         int first, const Partial<kCount, kAdjacent>& result, bool live = true) {
  if (work.entries == 1 && !params.joined.data) {
    const QueryRow row = column.row(params);
    return write_output(params, work, row, row.in(params.out, first), live ? first : params.out.dim, result);
  }
  const RunPartials<kStored> partials(params, work, column, first, work.entry);
  const auto& x = result.values;
  float unit = 1;
  if constexpr (kStored == kF32) {
    if (live) *reinterpret_cast<float4*>(partials.values) = as_float4(x);
  } else {
    const HalfRange range(max_lanes<1, kRun / kCount>(largest_magnitude(x)));
    uint32_t pairs[kCount / 2];
    UNROLL for (int i = 0; i < kCount; i += 2) pairs[i / 2] =
        to_half_pair(x[i] * range.gain, x[i + 1] * range.gain);
    constexpr int kGathered = kAdjacent < 8 ? 8 : kAdjacent;
    if constexpr (kAdjacent < 8) gather_pairs(pairs);
    char* address = partials.values + lane_index() % (kRun / kCount) * (kGathered - kAdjacent) * 2;
    store_words<2, kGathered, kCount, 8>(address, live ? kRun : 0, true, [&](int i) { return pairs[i / 2]; });
    unit = range.unit;
  }
  if (live && first % kRun == 0) *partials.states = {result.softmax.reference, result.softmax.sum, unit, 0};
}

}  // namespace turbo_fattn
