// Merges the outputs of attention calls over disjoint keys. A warp takes one run of one row.
#include "kv/plain.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

// Parts whose loads are in flight together.
constexpr int kBatch = 4;

__global__ void merge_outputs(const __grid_constant__ MergeParams params) {
  int index = blockIdx.x * warp_count() + warp_index();
  const bool is_live = index < params.rows;
  const int head = take_coordinate(index, params.heads), token = take_coordinate(index, params.tokens);
  const int batch = index, first = blockIdx.y * kRun + 4 * lane_index();
  await_previous_kernel();
  allow_next_kernel();
  if (!is_live) return;

  const auto part_row = [&](const RowTensor& tensor, int part) {
    return row_at(tensor, part * params.batch + batch, token, head);
  };
  const auto log_sum_exp_of = [&](int part) {
    return *reinterpret_cast<const float*>(part_row(params.part_log_sum_exps, part));
  };
  float largest = -INFINITY;
  for (int part = lane_index(); part < params.part_count; part += 32)
    largest = fmaxf(largest, log_sum_exp_of(part));
  largest = max_lanes<1, 32>(largest);

  Quad sums = {};
  float total = 0;
  for (int done = 0; done < params.part_count; done += kBatch) {
    float log_sum_exps[kBatch];
    PlainBits<4> bits[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const int part = min(done + i, params.part_count - 1);
      log_sum_exps[i] = log_sum_exp_of(part);
      bits[i].load(params.parts, part_row(params.parts, part) + first * value_bytes(params.parts.format),
                   first);
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      // An empty part's values may be anything.
      if (done + i >= params.part_count || log_sum_exps[i] == -INFINITY) continue;
      Quad values;
      bits[i].widen(values, params.parts.format);
      const float weight = expf(log_sum_exps[i] - largest);
      total += weight;
      UNROLL for (int j = 0; j < 4; ++j) sums[j] += weight * values[j];
    }
  }
  UNROLL for (float& sum : sums) sum = total == 0 ? 0 : sum / total;
  store_plain<4>(params.out, row_at(params.out, batch, token, head) + first * value_bytes(params.out.format),
                 first, sums);
  if (params.log_sum_exp.data && first == 0) {
    *reinterpret_cast<float*>(row_at(params.log_sum_exp, batch, token, head)) = largest + logf(total);
  }
}

}  // namespace turbo_fattn

const void* turbo_fattn_merge_outputs_kernel() {
  return reinterpret_cast<const void*>(turbo_fattn::merge_outputs);
}
