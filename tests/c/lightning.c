// Lightning attention through the C ABI: prefill, then decode from its states, and bad input.
#include "harness.h"

enum { SEQUENCES = 2, SLOTS = 3, HEADS = 2, DIM = 64, WIDTH = HEADS * DIM, STATE = HEADS * DIM * DIM };
enum { MOST_TOKENS = 170 };
#define ERROR_LIMIT 4e-3

static const float rates[HEADS] = {0.01f, 2};
static const int32_t slots[SEQUENCES] = {2, 0};

static tfa_tensor new_rows(int64_t tokens, float* stored) {
  fill_random(stored, (size_t)tokens * WIDTH);
  const tfa_tensor source = new_tensor(stored, TFA_FORMAT_F32, tokens, HEADS, DIM);
  const tfa_tensor rows = converted(tfa_encode, source, TFA_FORMAT_BF16, DIM);
  download_decoded(stored, rows);
  return rows;
}

static tfa_tensor new_pool(void) {
  tfa_tensor pool = new_tensor(NULL, TFA_FORMAT_F32, SLOTS * HEADS, DIM, DIM);
  pool.shape[0] = SLOTS;
  pool.shape[1] = HEADS;
  return pool;
}

// The last call's inputs, and the recurrence over all calls so far.
static float q[MOST_TOKENS * WIDTH], k[MOST_TOKENS * WIDTH], v[MOST_TOKENS * WIDTH];
static double states[SLOTS][HEADS][DIM][DIM];

static tfa_lightning_params new_call(const int32_t* starts, tfa_tensor pool) {
  PARAMS(tfa_lightning_params, params);
  params.q = new_rows(starts[SEQUENCES], q);
  params.k = new_rows(starts[SEQUENCES], k);
  params.v = new_rows(starts[SEQUENCES], v);
  params.out = new_tensor(NULL, TFA_FORMAT_BF16, starts[SEQUENCES], HEADS, DIM);
  params.rates = new_memory(rates, sizeof rates);
  params.initial_state = params.final_state = pool;
  params.slots = new_memory(slots, sizeof slots);
  params.starts = new_memory(starts, (SEQUENCES + 1) * sizeof *starts);
  params.count = SEQUENCES;
  params.status_word = new_status_word();
  SIZED(tfa_plan, plan);
  CHECK_OK(tfa_lightning_plan(&params, &plan));
  params.workspace = new_memory(NULL, plan.workspace_bytes);
  return params;
}

static void advance(int slot, int token, double scale, float* out) {
  for (int row = 0; row < WIDTH; row++) {
    const int head = row / DIM, first = token * WIDTH + head * DIM;
    double *state = states[slot][head][row % DIM], sum = 0;
    for (int i = 0; i < DIM; i++) {
      state[i] = exp(-(double)rates[head]) * state[i] + (double)v[token * WIDTH + row] * k[first + i];
      sum += state[i] * q[first + i];
    }
    out[token * WIDTH + row] = (float)(scale * sum);
  }
}

static void check_call(const tfa_lightning_params* params, const int32_t* starts, double scale) {
  static float out[MOST_TOKENS * WIDTH], expected[MOST_TOKENS * WIDTH];
  static float pool[SLOTS * STATE], expected_pool[SLOTS * STATE];
  CHECK_OK(tfa_lightning(params));
  for (int s = 0; s < SEQUENCES; s++) {
    for (int token = starts[s]; token < starts[s + 1]; token++) advance(slots[s], token, scale, expected);
  }
  for (int i = 0; i < SLOTS * STATE; i++) {
    expected_pool[i] = (float)states[i / STATE][i / DIM / DIM % HEADS][i / DIM % DIM][i % DIM];
  }
  download_decoded(out, params->out);
  download(pool, params->final_state);
  CHECK_CLOSE(out, expected, (size_t)starts[SEQUENCES] * WIDTH, ERROR_LIMIT);
  CHECK_CLOSE(pool, expected_pool, SLOTS * STATE, ERROR_LIMIT);
  CHECK(read_status(params->status_word) == 0);
}

static const int32_t prompts[SEQUENCES + 1] = {0, 100, MOST_TOKENS}, one_each[SEQUENCES + 1] = {0, 1, 2};

static void decode_goes_on_from_prefill(void) {
  const tfa_tensor pool = new_pool();
  tfa_lightning_params params = new_call(prompts, pool);
  memset(&params.initial_state, 0, sizeof params.initial_state);
  check_call(&params, prompts, 0.125);

  params = new_call(one_each, pool);
  params.most_tokens = 1;
  params.scale = 2;
  check_call(&params, one_each, 2);

  params = new_call(one_each, pool);
  params.final_state = new_pool();
  check_call(&params, one_each, 0.125);
}

static void a_plan_needs_no_memory(void) {
  PARAMS(tfa_lightning_params, params);
  const tfa_tensor rows = {NULL, 0, TFA_FORMAT_F16, {1, 4096, 8, 128}, {0, 0, 0}};
  params.q = params.k = params.v = params.out = rows;
  params.count = 4096;
  params.most_tokens = 1;
  SIZED(tfa_plan, plan);
  CHECK_OK(tfa_lightning_plan(&params, &plan));
  CHECK(plan.path == (TEST_DEVICE == TFA_DEVICE_CPU ? TFA_PATH_CPU : TFA_PATH_VEC));
  CHECK(plan.workspace_bytes == 0 && plan.splits == 1);
}

static void bad_input_is_refused_or_reported(void) {
  const tfa_lightning_params good = new_call(one_each, new_pool());
  tfa_lightning_params params = good;
  const int64_t transposed[3] = {4 * STATE, 4 * DIM * DIM, 4};
  memcpy(params.initial_state.strides, transposed, sizeof transposed);
  CHECK_REFUSED(tfa_lightning(&params), TFA_INVALID, "initial_state: K must be contiguous");
  params.final_state = params.initial_state;
  CHECK_REFUSED(tfa_lightning(&params), TFA_INVALID, "K must be contiguous");

  params = good, params.flags = TFA_CAUSAL;
  CHECK_REFUSED(tfa_lightning(&params), TFA_INVALID, "flags");
  params = good, params.count = -1;
  CHECK_REFUSED(tfa_lightning(&params), TFA_INVALID, "count");
  params = good, params.count = 0;
  CHECK_REFUSED(tfa_lightning(&params), TFA_INVALID, "count");
  params = good, memset(&params.starts, 0, sizeof params.starts);
  CHECK_REFUSED(tfa_lightning(&params), TFA_INVALID, "starts: the pointer is null");
  params = good, params.q.format = TFA_FORMAT_F32;
  CHECK_REFUSED(tfa_lightning(&params), TFA_UNSUPPORTED, "f16 or bf16");
  CHECK_REFUSED(tfa_lightning(NULL), TFA_INVALID, "null");

  const float negative[HEADS] = {-0.01f, 0};
  const int32_t outside[SEQUENCES] = {0, SLOTS};
  params = good;
  params.rates = new_memory(negative, sizeof negative);
  params.slots = new_memory(outside, sizeof outside);
  CHECK_OK(tfa_lightning(&params));
  CHECK(read_status(params.status_word) == (TFA_RATE_OUT_OF_RANGE | TFA_ROW_OUT_OF_RANGE));
}

int main(void) {
  decode_goes_on_from_prefill();
  a_plan_needs_no_memory();
  bad_input_is_refused_or_reported();
  puts("lightning: passed");
  return 0;
}
