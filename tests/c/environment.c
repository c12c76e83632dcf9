// Prints the plan that the environment's settings give a call on the CPU, or why there is none.
#include "harness.h"

int main(void) {
  const tfa_tensor query = {NULL, 0, TFA_FORMAT_F32, {1, 1, 8, 128}, {0, 0, 0}};
  const tfa_tensor cache = {NULL, 0, TFA_FORMAT_TURBO4, {1, 4096, 2, 128}, {0, 0, 0}};
  SIZED(tfa_attention_params, params);
  SIZED(tfa_plan, plan);
  params.device = TFA_DEVICE_CPU;
  params.q = params.out = query;
  params.k = params.v = cache;
  const int32_t status = tfa_attention_plan(&params, &plan);
  printf("status %d, %d splits: %s\n", (int)status, (int)plan.splits, tfa_last_error());
  return 0;
}
