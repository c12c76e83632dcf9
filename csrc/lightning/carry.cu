// Turns the sum of each segment into the state at its end. A thread carries four values through a sequence.
#include "lightning/segment.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn::lightning {

// Segments whose loads are in flight together.
constexpr int kCarryBatch = 16;

__global__ void carry(const __grid_constant__ LightningCarryParams params) {
  const LightningParams& call = params.call;
  const LightningCuts& cuts = params.cuts;
  const BlockIndex block(call);
  await_previous_kernel();
  allow_next_kernel();
  const int index = params.goes_by_cuts ? CutSequence::index_at_cut(call, cuts, block.item) : block.item;
  const CutSequence sequence(call, cuts, index, block.head);
  if (params.goes_by_cuts ? sequence.segment_after(block.item) != 1 : sequence.segments() == 1) return;

  const auto own = [&](float* state) -> float4& {
    return reinterpret_cast<float4*>(state)[block.slice * blockDim.x + threadIdx.x];
  };
  const float4 initial = call.initial_state.data ? own(sequence.state(call.initial_state)) : float4{};
  float4 state = initial;
  const float decay = expf(-sequence.rate * cuts.tokens.value);
  for (int first = 1; first < sequence.segments(); first += kCarryBatch) {
    float4 sums[kCarryBatch];
    UNROLL for (int i = 0; i < kCarryBatch; ++i) {
      sums[i] = own(sequence.state_before(call, cuts.states, min(first + i, sequence.segments() - 1)));
    }
    UNROLL for (int i = 0; i < kCarryBatch; ++i) {
      state = {decay * state.x + sums[i].x, decay * state.y + sums[i].y, decay * state.z + sums[i].z,
               decay * state.w + sums[i].w};
      if (first + i < sequence.segments()) own(sequence.state_before(call, cuts.states, first + i)) = state;
    }
  }
  if (call.initial_state.data) own(sequence.state_before(call, cuts.initial_states, 1)) = initial;
}

}  // namespace turbo_fattn::lightning

const void* turbo_fattn_lightning_carry_kernel() {
  return reinterpret_cast<const void*>(turbo_fattn::lightning::carry);
}
