// The operators and options of the C ABI give the right values on contiguous caches.
#include "harness.h"

enum { KEYS = 70, QUERIES = 3, Q_HEADS = 4, KV_HEADS = 2, DIM = 128 };
enum { Q_VALUES = QUERIES * Q_HEADS * DIM, KV_VALUES = KEYS * KV_HEADS * DIM };

static float q[Q_VALUES], k[KV_VALUES], v[KV_VALUES];

// Appends all of k and v to new caches.
static tfa_append_params new_append(int32_t k_format, int32_t v_format) {
  PARAMS(tfa_append_params, params);
  params.k = new_tensor(k, TFA_FORMAT_F32, KEYS, KV_HEADS, DIM);
  params.v = new_tensor(v, TFA_FORMAT_F32, KEYS, KV_HEADS, DIM);
  params.k_cache = new_tensor(NULL, k_format, KEYS, KV_HEADS, DIM);
  params.v_cache = new_tensor(NULL, v_format, KEYS, KV_HEADS, DIM);
  return params;
}

static tfa_attention_params new_attention(const tfa_append_params* append) {
  PARAMS(tfa_attention_params, params);
  params.q = new_tensor(q, TFA_FORMAT_F32, QUERIES, Q_HEADS, DIM);
  params.k = append->k_cache;
  params.v = append->v_cache;
  params.out = new_tensor(NULL, TFA_FORMAT_F32, QUERIES, Q_HEADS, DIM);
  return params;
}

static tfa_attention_params over_filled_cache(int32_t k_format, int32_t v_format) {
  const tfa_append_params append = new_append(k_format, v_format);
  CHECK_OK(tfa_append(&append));
  return new_attention(&append);
}

static const float sinks[Q_HEADS] = {5, -1, 3, 0};

static double mask_value(int query, int key) { return (query + key) % 3 == 0 ? -INFINITY : -(key % 2); }

static tfa_tensor new_mask(void) {
  uint16_t halves[QUERIES * KEYS];
  for (int i = 0; i < QUERIES * KEYS; i++) {
    const double value = mask_value(i / KEYS, i % KEYS);
    halves[i] = value == 0 ? 0 : value == -1 ? 0xBC00 : 0xFC00;
  }
  return new_tensor(halves, TFA_FORMAT_F16, QUERIES, 1, KEYS);
}

static double logit(const tfa_attention_params* params, double dot, int query, int head, int key) {
  const int64_t first = params->flags & TFA_HAS_FIRST_POSITION ? params->first_position : KEYS - QUERIES;
  const int64_t distance = first + query - key;
  if ((params->flags & TFA_CAUSAL) && distance < 0) return -INFINITY;
  if (params->window && distance >= params->window) return -INFINITY;
  double x =
      dot * (params->scale != 0 || (params->flags & TFA_HAS_SCALE) ? params->scale : 1 / sqrt(1.0 * DIM));
  if (params->softcap != 0) x = params->softcap * tanh(x / params->softcap);
  const double slope = exp2(-params->max_bias * (head + 1) / Q_HEADS);
  if (params->mask.data) return x + slope * mask_value(query, key);
  return params->max_bias != 0 ? x - slope * fabs((double)distance) : x;
}

// Compares the output with attention in double precision over the decoded cache.
static void check_output(const tfa_attention_params* params) {
  static float keys[KV_VALUES], values[KV_VALUES], actual[Q_VALUES], expected[Q_VALUES];
  download_decoded(keys, params->k);
  download_decoded(values, params->v);
  for (int row = 0; row < QUERIES * Q_HEADS; row++) {
    const int head = row % Q_HEADS;
    double total = params->sinks.data ? exp(sinks[head]) : 0, sums[DIM] = {0};
    for (int key = 0; key < KEYS; key++) {
      const int start = (key * KV_HEADS + head / (Q_HEADS / KV_HEADS)) * DIM;
      double dot = 0;
      for (int i = 0; i < DIM; i++) dot += (double)q[row * DIM + i] * keys[start + i];
      const double weight = exp(logit(params, dot, row / Q_HEADS, head, key));
      total += weight;
      for (int i = 0; i < DIM; i++) sums[i] += weight * values[start + i];
    }
    for (int i = 0; i < DIM; i++) expected[row * DIM + i] = (float)(sums[i] / total);
  }
  download(actual, params->out);
  CHECK_CLOSE(actual, expected, Q_VALUES, ATTENTION_ERROR_LIMIT);
}

static void check_attention(tfa_attention_params params) {
  attend(params);
  check_output(&params);
}

#ifdef TEST_ON_GPU
// It runs first, so that the library's first use of the GPU is inside the capture.
static void a_graph_replays_append_and_attention(void) {
  const tfa_append_params append = new_append(TFA_FORMAT_TURBO4, TFA_FORMAT_TURBO4);
  tfa_attention_params attention = new_attention(&append);
  attention.workspace = new_memory(NULL, 1 << 22);
  const cudaGraphExec_t executable = capture(&append, &attention);
  for (int replay = 0; replay < 2; replay++) {
    fill_random(q, Q_VALUES);
    copy(attention.q.data, q, sizeof q);
    CHECK_CUDA(cudaGraphLaunch(executable, test_stream()));
    check_output(&attention);
  }
  CHECK_CUDA(cudaGraphExecDestroy(executable));
}
#endif

static void every_format_stores_rows_and_serves_attention(void) {
  static const struct {
    const char* name;
    int32_t format;
    size_t row_bytes;
    int64_t block_values;
    double loss;
  } formats[] = {{"f32", TFA_FORMAT_F32, 512, 1, 0},          {"f16", TFA_FORMAT_F16, 256, 1, 5e-4},
                 {"bf16", TFA_FORMAT_BF16, 256, 1, 4e-3},     {"q8_0", TFA_FORMAT_Q8_0, 136, 32, 6e-3},
                 {"q4_0", TFA_FORMAT_Q4_0, 72, 32, 0.1},      {"turbo2", TFA_FORMAT_TURBO2, 34, 128, 0.4},
                 {"turbo3", TFA_FORMAT_TURBO3, 50, 128, 0.2}, {"turbo4", TFA_FORMAT_TURBO4, 66, 128, 0.11}};
  static float decoded[KV_VALUES];
  const tfa_tensor source = new_tensor(k, TFA_FORMAT_F32, KEYS, KV_HEADS, DIM);
  for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
    const int32_t format = formats[i].format;
    CHECK(tfa_format_from_name(formats[i].name) == format);
    CHECK(tfa_row_bytes(format, DIM) == formats[i].row_bytes);
    CHECK(tfa_block_values(format) == formats[i].block_values);
    download_decoded(decoded, converted(tfa_encode, source, format, DIM));
    CHECK_CLOSE(decoded, k, KV_VALUES, formats[i].loss);

    const tfa_attention_params params = over_filled_cache(format, TFA_FORMAT_TURBO3);
    download_decoded(decoded, params.k);
    CHECK_CLOSE(decoded, k, KV_VALUES, formats[i].loss);
    download_decoded(decoded, params.v);
    CHECK_CLOSE(decoded, v, KV_VALUES, 0.2);
    check_attention(params);
  }
  CHECK(tfa_row_bytes(TFA_FORMAT_TURBO4, 64) == 66);
}

static void options_reach_the_operator(void) {
  const tfa_attention_params plain = over_filled_cache(TFA_FORMAT_Q8_0, TFA_FORMAT_TURBO3);
  tfa_attention_params params = plain;
  params.mask = new_mask();
  params.sinks = new_memory(sinks, sizeof sinks);
  params.scale = 0.125f;
  params.softcap = 3;
  check_attention(params);

  params = plain;
  params.flags = TFA_CAUSAL;
  params.window = 20;
  params.max_bias = 8;
  check_attention(params);
  params.flags |= TFA_HAS_FIRST_POSITION;
  check_attention(params);
  params.first_position = 40;
  check_attention(params);

  params = plain;
  params.flags = TFA_HAS_SCALE;
  check_attention(params);
}

static void strides_are_in_bytes(void) {
  static float head_major[Q_VALUES];
  for (int row = 0; row < QUERIES * Q_HEADS; row++) {
    memcpy(&head_major[(row % Q_HEADS * QUERIES + row / Q_HEADS) * DIM], &q[row * DIM], DIM * sizeof(float));
  }
  tfa_attention_params params = over_filled_cache(TFA_FORMAT_TURBO4, TFA_FORMAT_TURBO4);
  copy(params.q.data, head_major, sizeof head_major);
  params.q.strides[1] = DIM * sizeof(float);
  params.q.strides[2] = QUERIES * DIM * sizeof(float);
  check_attention(params);
}

static void settings_in_code_choose_the_plan(void) {
  tfa_attention_params params = over_filled_cache(TFA_FORMAT_TURBO4, TFA_FORMAT_TURBO4);
  SIZED(tfa_settings, settings);
  params.settings = &settings;
#ifdef TEST_ON_GPU
  const int32_t paths[] = {TFA_PATH_VEC, TFA_PATH_MMA}, device = TFA_DEVICE_GPU;
  settings.avoid_mma = 1;
  CHECK(plan_of(&params).path == TFA_PATH_VEC);
#else
  const int32_t paths[] = {TFA_PATH_CPU}, device = TFA_DEVICE_CPU;
#endif
  for (size_t i = 0; i < sizeof paths / sizeof *paths; i++) {
    settings.path = paths[i];
    settings.splits = 3;
    const tfa_plan plan = plan_of(&params);
    CHECK(plan.path == paths[i] && plan.splits == 3 && plan.device == device && plan.workspace_bytes > 0);

    tfa_attention_params query = params;
    query.q.data = query.k.data = query.v.data = query.out.data = NULL;
    query.q.bytes = query.k.bytes = query.v.bytes = query.out.bytes = 0;
    const tfa_plan without_memory = plan_of(&query);
    CHECK(memcmp(&plan, &without_memory, sizeof plan) == 0);

    params.device = plan.device;
    check_attention(params);
  }
}

static void a_host_can_rotate_in_its_own_graph(void) {
  const tfa_attention_params fused = over_filled_cache(TFA_FORMAT_TURBO4, TFA_FORMAT_TURBO2);
  tfa_attention_params params = fused;
  params.q = converted(tfa_rotate, fused.q, TFA_FORMAT_F32, DIM);
  params.flags = TFA_QUERY_ROTATED;
  check_attention(params);

  params = fused;
  params.flags = TFA_OUTPUT_ROTATED;
  attend(params);
  params.out = converted(tfa_unrotate, params.out, TFA_FORMAT_F32, DIM);
  check_output(&params);
}

// Appends four tokens of K alone to an f32 cache of six rows, and returns the status word.
static uint32_t check_placement(tfa_append_params params, const int* token_of_row) {
  enum { TOKENS = 4, ROWS = 6, WIDTH = KV_HEADS * DIM };
  float actual[ROWS * WIDTH], expected[ROWS * WIDTH] = {0};
  params.k = new_tensor(k, TFA_FORMAT_F32, TOKENS, KV_HEADS, DIM);
  params.k_cache = new_tensor(NULL, TFA_FORMAT_F32, ROWS, KV_HEADS, DIM);
  params.status_word = new_status_word();
  CHECK_OK(tfa_append(&params));
  for (int row = 0; row < ROWS; row++) {
    if (token_of_row[row] < 0) continue;
    memcpy(&expected[row * WIDTH], &k[token_of_row[row] * WIDTH], WIDTH * sizeof(float));
  }
  download(actual, params.k_cache);
  CHECK(memcmp(actual, expected, sizeof actual) == 0);
  return read_status(params.status_word);
}

static void append_places_rows(void) {
  const int32_t narrow[] = {5, -1, 0, 2};
  const int64_t wide[] = {3, 1, 6, (int64_t)1 << 32};
  const int from_second[] = {-1, 0, 1, 2, 3, -1}, by_narrow[] = {2, -1, 3, -1, -1, 0};
  const int by_wide[] = {-1, 1, -1, 0, -1, -1};
  PARAMS(tfa_append_params, params);
  params.first_row = 1;
  CHECK(check_placement(params, from_second) == 0);
  params.first_row = 0;
  params.index_type = TFA_INDEX_I32;
  params.rows = new_memory(narrow, sizeof narrow);
  CHECK(check_placement(params, by_narrow) == 0);
  params.index_type = TFA_INDEX_I64;
  params.rows = new_memory(wide, sizeof wide);
  CHECK(check_placement(params, by_wide) == TFA_ROW_OUT_OF_RANGE);
}

static uint32_t status_of_encoding(float value) {
  const float row[DIM] = {value};
  PARAMS(tfa_convert_params, params);
  params.source = new_tensor(row, TFA_FORMAT_F32, 1, 1, DIM);
  params.destination = new_tensor(NULL, TFA_FORMAT_TURBO4, 1, 1, DIM);
  params.status_word = new_status_word();
  CHECK_OK(tfa_encode(&params));
  return read_status(params.status_word);
}

// Stores heads of 64 in turbo4 with each operator. The search leaves a fifth of the nearest encoder's error.
static void check_encoder(int32_t encoder, double least_error, double most_error) {
  enum { ROWS = 32, HEAD = 64, VALUES = ROWS * HEAD };
  static float values[VALUES], decoded[VALUES];
  fill_random(values, VALUES);
  PARAMS(tfa_append_params, append);
  PARAMS(tfa_convert_params, convert);
  append.encoder = convert.encoder = encoder;
  append.k = convert.source = new_tensor(values, TFA_FORMAT_F32, ROWS, 1, HEAD);
  for (int way = 0; way < 3; way++) {
    append.k_cache = convert.destination = new_tensor(NULL, TFA_FORMAT_TURBO4, ROWS, 1, HEAD);
    CHECK_OK(way == 0 ? tfa_append(&append) : way == 1 ? tfa_encode(&convert) : tfa_convert(&convert));
    download_decoded(decoded, append.k_cache);
    const double error = relative_error(decoded, values, VALUES);
    CHECK(least_error <= error && error <= most_error);
  }
}

int main(void) {
  CHECK(strcmp(tfa_version(), TFA_VERSION) == 0);
  fill_random(q, Q_VALUES);
  fill_random(k, KV_VALUES);
  fill_random(v, KV_VALUES);
#ifdef TEST_ON_GPU
  a_graph_replays_append_and_attention();
#endif
  every_format_stores_rows_and_serves_attention();
  options_reach_the_operator();
  strides_are_in_bytes();
  settings_in_code_choose_the_plan();
  a_host_can_rotate_in_its_own_graph();
  append_places_rows();
  check_encoder(TFA_ENCODER_DEFAULT, 0.015, 0.025);
  check_encoder(TFA_ENCODER_SEARCH, 0.015, 0.025);
  check_encoder(TFA_ENCODER_NEAREST, 0.08, 0.11);
  CHECK(status_of_encoding(1) == 0);
  CHECK(status_of_encoding(125000) == TFA_SATURATED);
  CHECK(status_of_encoding(NAN) & TFA_NON_FINITE);
  puts("operators: passed");
  return 0;
}
