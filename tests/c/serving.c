// Paged and ragged calls, and the operators around them, give the right values through the C ABI.
#include "harness.h"

enum { SEQUENCES = 3, PAGE = 16, PAGES = 12, TABLE_WIDTH = 5, ROOM = TABLE_WIDTH * PAGE };
enum { Q_HEADS = 4, KV_HEADS = 2, DIM = 128, TOKENS = 24 };
enum { Q_WIDTH = Q_HEADS * DIM, KV_WIDTH = KV_HEADS * DIM, KV_VALUES = SEQUENCES * ROOM * KV_WIDTH };

static const int32_t lengths[SEQUENCES] = {37, 16, 70};
static const int32_t table[SEQUENCES][TABLE_WIDTH] = {
    {7, 2, 9, -1, 99}, {4, INT32_MAX, 0, 0, 0}, {11, 0, 5, 3, 8}};
static const int32_t one_query_each[SEQUENCES + 1] = {0, 1, 2, 3},
                                                ragged_starts[SEQUENCES + 1] = {0, 1, 1, 21};

// K and V are [SEQUENCES, ROOM, KV_HEADS, DIM]. The stored ones are what a contiguous cache makes of them.
static float q[TOKENS * Q_WIDTH], k[KV_VALUES], v[KV_VALUES], stored_k[KV_VALUES], stored_v[KV_VALUES];

// Shares a packed tensor's tokens out among `batch` entries.
static tfa_tensor batched(tfa_tensor tensor, int64_t batch) {
  tensor.shape[0] = batch;
  tensor.shape[1] /= batch;
  return tensor;
}

// Entry `index` of a packed tensor.
static tfa_tensor entry(tfa_tensor tensor, int index) {
  tensor.bytes /= (size_t)tensor.shape[0];
  tensor.data = (char*)tensor.data + index * tensor.bytes;
  tensor.shape[0] = 1;
  return tensor;
}

static tfa_tensor all_rows(const float* values) {
  return new_tensor(values, TFA_FORMAT_F32, SEQUENCES * ROOM, KV_HEADS, DIM);
}

static tfa_tensor new_cache(const float* values, int32_t format, float* stored) {
  const tfa_tensor cache = converted(tfa_encode, all_rows(values), format, DIM);
  download_decoded(stored, cache);
  return batched(cache, SEQUENCES);
}

static tfa_tensor new_pool(int32_t format, int heads_first) {
  tfa_tensor pool = batched(new_tensor(NULL, format, PAGES * PAGE, KV_HEADS, DIM), PAGES);
  if (heads_first) {
    pool.strides[1] = (int64_t)tfa_row_bytes(format, DIM);
    pool.strides[2] = PAGE * pool.strides[1];
    pool.strides[0] = KV_HEADS * pool.strides[2];
  }
  return pool;
}

// Appends every sequence's keys and values to new pools.
static tfa_append_params new_paged_append(int32_t k_format, int32_t v_format, int heads_first) {
  int64_t slots[SEQUENCES][ROOM];
  for (int s = 0; s < SEQUENCES; s++) {
    for (int j = 0; j < ROOM; j++) slots[s][j] = j < lengths[s] ? table[s][j / PAGE] * PAGE + j % PAGE : -1;
  }
  new_cache(k, k_format, stored_k);
  new_cache(v, v_format, stored_v);
  PARAMS(tfa_append_params, params);
  params.k = all_rows(k);
  params.v = all_rows(v);
  params.k_cache = new_pool(k_format, heads_first);
  params.v_cache = new_pool(v_format, heads_first);
  params.index_type = TFA_INDEX_I64;
  params.slots = new_memory(slots, sizeof slots);
  params.status_word = new_status_word();
  return params;
}

static tfa_append_params filled_pools(int32_t k_format, int32_t v_format, int heads_first) {
  const tfa_append_params append = new_paged_append(k_format, v_format, heads_first);
  CHECK_OK(tfa_append(&append));
  CHECK(read_status(append.status_word) == 0);
  return append;
}

static tfa_sequences new_sequences(int is_paged, int is_ragged) {
  SIZED(tfa_sequences, sequences);
  sequences.count = SEQUENCES;
  sequences.lengths = new_memory(lengths, sizeof lengths);
  if (is_paged) {
    sequences.page_table = new_memory(table, sizeof table);
    sequences.table_width = TABLE_WIDTH;
  }
  if (is_ragged) sequences.query_starts = new_memory(ragged_starts, sizeof ragged_starts);
  return sequences;
}

static tfa_attention_params new_attention(tfa_tensor keys, tfa_tensor values,
                                          const tfa_sequences* sequences) {
  const int is_ragged = sequences->query_starts.data != NULL;
  const int64_t tokens = is_ragged ? (int)TOKENS : (int)SEQUENCES, batch = is_ragged ? 1 : SEQUENCES;
  PARAMS(tfa_attention_params, params);
  params.flags = TFA_CAUSAL;
  params.q = batched(new_tensor(q, TFA_FORMAT_F32, tokens, Q_HEADS, DIM), batch);
  params.k = keys;
  params.v = values;
  params.sequences = sequences;
  params.out = batched(new_tensor(NULL, TFA_FORMAT_F32, tokens, Q_HEADS, DIM), batch);
  params.log_sum_exp = batched(new_tensor(NULL, TFA_FORMAT_F32, tokens, Q_HEADS, 1), batch);
  params.status_word = new_status_word();
  return params;
}

// One row of attention in double precision over a sequence's first `keys`. It returns the log-sum-exp.
static float expected_row(float* out, int row, int sequence, int keys) {
  double total = 0, sums[DIM] = {0};
  for (int key = 0; key < keys; key++) {
    const int start = (sequence * ROOM + key) * KV_WIDTH + row % Q_HEADS / (Q_HEADS / KV_HEADS) * DIM;
    double dot = 0;
    for (int i = 0; i < DIM; i++) dot += (double)q[row * DIM + i] * stored_k[start + i];
    const double weight = exp(dot / sqrt(1.0 * DIM));
    total += weight;
    for (int i = 0; i < DIM; i++) sums[i] += weight * stored_v[start + i];
  }
  for (int i = 0; i < DIM; i++) out[row * DIM + i] = (float)(sums[i] / total);
  return (float)log(total);
}

// Checks the rows of a sequence of `length` keys, whose queries are its last tokens.
static void check_sequence(tfa_tensor out, tfa_tensor log_sum_exp, const int32_t* starts, int sequence,
                           int length) {
  static float actual[TOKENS * Q_WIDTH], expected[TOKENS * Q_WIDTH];
  float actual_sums[TOKENS * Q_HEADS], expected_sums[TOKENS * Q_HEADS];
  const int first = starts[sequence] * Q_HEADS, end = starts[sequence + 1] * Q_HEADS;
  if (first == end) return;
  for (int row = first; row < end; row++) {
    expected_sums[row] = expected_row(expected, row, sequence, length - (end - 1 - row) / Q_HEADS);
  }
  download(actual, out);
  download(actual_sums, log_sum_exp);
  CHECK_CLOSE(&actual[first * DIM], &expected[first * DIM], (end - first) * DIM, ATTENTION_ERROR_LIMIT);
  CHECK_CLOSE(&actual_sums[first], &expected_sums[first], end - first, ATTENTION_ERROR_LIMIT);
}

static void check_batch(const tfa_attention_params* params, const int32_t* starts, const int32_t* keys) {
  for (int s = 0; s < SEQUENCES; s++) check_sequence(params->out, params->log_sum_exp, starts, s, keys[s]);
  CHECK(read_status(params->status_word) == 0);
}

// Whether each output value of tokens `first` up to `end` is `value`, which may be NaN.
static int tokens_are(tfa_tensor out, int first, int end, float value) {
  static float values[TOKENS * Q_WIDTH];
  download(values, out);
  for (int i = first * Q_WIDTH; i < end * Q_WIDTH; i++) {
    if (isnan(value) ? !isnan(values[i]) : values[i] != value) return 0;
  }
  return 1;
}

static void check_decode_and_ragged(tfa_tensor keys, tfa_tensor values, int is_paged) {
  const tfa_sequences even = new_sequences(is_paged, 0), ragged = new_sequences(is_paged, 1);
  const tfa_attention_params decode = new_attention(keys, values, &even);
  attend(decode);
  check_batch(&decode, one_query_each, lengths);

  const tfa_attention_params mixed = new_attention(keys, values, &ragged);
  static float sevens[TOKENS * Q_WIDTH];
  for (int i = 0; i < TOKENS * Q_WIDTH; i++) sevens[i] = 7;
  copy(mixed.out.data, sevens, sizeof sevens);
  attend(mixed);
  check_batch(&mixed, ragged_starts, lengths);
  CHECK(tokens_are(mixed.out, ragged_starts[SEQUENCES], TOKENS, 7));
}

static void pools_and_caches_serve_decode_and_ragged_batches(void) {
  const int32_t formats[][2] = {{TFA_FORMAT_TURBO4, TFA_FORMAT_TURBO4},
                                {TFA_FORMAT_Q8_0, TFA_FORMAT_TURBO3},
                                {TFA_FORMAT_F16, TFA_FORMAT_F16}};
  for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
    for (int heads_first = 0; heads_first < 2; heads_first++) {
      const tfa_append_params pools = filled_pools(formats[i][0], formats[i][1], heads_first);
      check_decode_and_ragged(pools.k_cache, pools.v_cache, 1);
    }
    check_decode_and_ragged(new_cache(k, formats[i][0], stored_k), new_cache(v, formats[i][1], stored_v), 0);
  }
}

#ifdef TEST_ON_GPU
static void a_graph_follows_the_lengths(void) {
  const tfa_append_params append = new_paged_append(TFA_FORMAT_TURBO4, TFA_FORMAT_TURBO4, 0);
  const tfa_sequences sequences = new_sequences(1, 0);
  tfa_attention_params attention = new_attention(append.k_cache, append.v_cache, &sequences);
  attention.workspace = new_memory(NULL, plan_of(&attention).workspace_bytes);
  const cudaGraphExec_t graph = capture(&append, &attention);
  const int32_t steps[][SEQUENCES] = {{1, 1, 1}, {37, 16, 70}, {17, 3, 64}};
  for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
    copy(sequences.lengths.data, steps[i], sizeof steps[i]);
    CHECK_CUDA(cudaGraphLaunch(graph, test_stream()));
    check_batch(&attention, one_query_each, steps[i]);
  }
  CHECK_CUDA(cudaGraphExecDestroy(graph));
}
#endif

static void a_plan_needs_no_arrays(void) {
  const tfa_tensor pool = new_pool(TFA_FORMAT_TURBO4, 0);
  tfa_sequences sequences = new_sequences(1, 1);
  sequences.most_queries = 20;
  const tfa_attention_params params = new_attention(pool, pool, &sequences);
  const tfa_plan with_arrays = plan_of(&params);
  sequences.lengths = sequences.page_table = sequences.query_starts = new_memory(NULL, 0);
  const tfa_plan without_arrays = plan_of(&params);
  CHECK(memcmp(&with_arrays, &without_arrays, sizeof with_arrays) == 0);
}

static void set_entry(tfa_memory array, int index, int32_t value) {
  copy((int32_t*)array.data + index, &value, sizeof value);
}

static void check_only_the_last_sequence_fails(const tfa_append_params* pools, tfa_sequences sequences,
                                               uint32_t bit) {
  const tfa_attention_params params = new_attention(pools->k_cache, pools->v_cache, &sequences);
  attend(params);
  CHECK(read_status(params.status_word) == bit);
  CHECK(tokens_are(params.out, SEQUENCES - 1, SEQUENCES, NAN));
  for (int s = 0; s < SEQUENCES - 1; s++)
    check_sequence(params.out, params.log_sum_exp, one_query_each, s, lengths[s]);
}

static void bad_values_on_the_device_are_reported(void) {
  const tfa_append_params pools = filled_pools(TFA_FORMAT_TURBO4, TFA_FORMAT_TURBO4, 0);
  tfa_sequences sequences = new_sequences(1, 0);
  set_entry(sequences.lengths, 2, ROOM + 1);
  check_only_the_last_sequence_fails(&pools, sequences, TFA_LENGTH_OUT_OF_RANGE);

  sequences = new_sequences(1, 0);
  sequences.most_keys = lengths[2] - 1;
  check_only_the_last_sequence_fails(&pools, sequences, TFA_LENGTH_OUT_OF_RANGE);

  sequences = new_sequences(1, 0);
  set_entry(sequences.page_table, 2 * TABLE_WIDTH + 1, PAGES);
  check_only_the_last_sequence_fails(&pools, sequences, TFA_PAGE_OUT_OF_RANGE);

  sequences = new_sequences(1, 1);
  set_entry(sequences.query_starts, SEQUENCES, TOKENS + 1);
  const tfa_attention_params params = new_attention(pools.k_cache, pools.v_cache, &sequences);
  attend(params);
  CHECK(read_status(params.status_word) == TFA_LENGTH_OUT_OF_RANGE && tokens_are(params.out, 0, TOKENS, NAN));

  const int64_t past_the_pool = PAGES * PAGE;
  copy(pools.slots.data, &past_the_pool, sizeof past_the_pool);
  CHECK_OK(tfa_append(&pools));
  CHECK(read_status(pools.status_word) == TFA_ROW_OUT_OF_RANGE);
}

// The first part has each sequence's first page, which leaves the second part empty for one of them.
static void merged_parts_equal_the_whole(void) {
  const tfa_append_params pools = filled_pools(TFA_FORMAT_TURBO4, TFA_FORMAT_TURBO3, 0);
  PARAMS(tfa_merge_params, merge);
  merge.parts = batched(new_tensor(NULL, TFA_FORMAT_F32, 2 * SEQUENCES, Q_HEADS, DIM), 2);
  merge.part_log_sum_exps = batched(new_tensor(NULL, TFA_FORMAT_F32, 2 * SEQUENCES, Q_HEADS, 1), 2);
  for (int part = 0; part < 2; part++) {
    const tfa_sequences sequences = new_sequences(1, 0);
    for (int s = 0; s < SEQUENCES; s++) {
      set_entry(sequences.lengths, s, part == 0 ? PAGE : lengths[s] - PAGE);
      copy((int32_t*)sequences.page_table.data + s * TABLE_WIDTH, &table[s][part],
           (TABLE_WIDTH - 1) * sizeof(int32_t));
    }
    tfa_attention_params params = new_attention(pools.k_cache, pools.v_cache, &sequences);
    params.out = batched(entry(merge.parts, part), SEQUENCES);
    params.log_sum_exp = batched(entry(merge.part_log_sum_exps, part), SEQUENCES);
    attend(params);
  }
  merge.out = new_tensor(NULL, TFA_FORMAT_F32, SEQUENCES, Q_HEADS, DIM);
  merge.log_sum_exp = new_tensor(NULL, TFA_FORMAT_F32, SEQUENCES, Q_HEADS, 1);
  CHECK_OK(tfa_merge(&merge));
  for (int s = 0; s < SEQUENCES; s++)
    check_sequence(merge.out, merge.log_sum_exp, one_query_each, s, lengths[s]);
}

static void copied_pages_stand_in_for_their_sources(void) {
  const tfa_append_params pools = filled_pools(TFA_FORMAT_Q8_0, TFA_FORMAT_TURBO3, 1);
  const int32_t pairs[][2] = {{table[0][2], 1}, {-1, table[1][0]}, {PAGES, table[0][0]}, {table[2][0], 10}};
  PARAMS(tfa_copy_pages_params, params);
  params.k_pool = pools.k_cache;
  params.v_pool = pools.v_cache;
  params.count = sizeof pairs / sizeof *pairs;
  params.pairs = new_memory(pairs, sizeof pairs);
  params.status_word = new_status_word();
  CHECK_OK(tfa_copy_pages(&params));
  CHECK(read_status(params.status_word) == TFA_PAGE_OUT_OF_RANGE);

  const tfa_sequences sequences = new_sequences(1, 0);
  set_entry(sequences.page_table, 2, 1);
  set_entry(sequences.page_table, 2 * TABLE_WIDTH, 10);
  const tfa_attention_params attention = new_attention(pools.k_cache, pools.v_cache, &sequences);
  attend(attention);
  check_batch(&attention, one_query_each, lengths);
}

// Shifts an f32 cache of four keys, each of which must then have moved by `moved`. It returns the status
// word.
static uint32_t check_shift(tfa_shift_params params, const int32_t* moved) {
  enum { KEYS = 4 };
  const int size = params.rope_size ? (int)params.rope_size : DIM - (int)params.rope_start;
  const int is_neox = params.rope_style == TFA_ROPE_NEOX;
  float frequencies[DIM / 2], actual[KEYS * KV_WIDTH], expected[KEYS * KV_WIDTH];
  memcpy(expected, k, sizeof expected);
  for (int pair = 0; pair < size / 2; pair++) {
    frequencies[pair] = (float)pow(10000, -2.0 * pair / size);
    for (int row = 0; row < KEYS * KV_HEADS; row++) {
      const int x = row * DIM + (int)params.rope_start + (is_neox ? pair : 2 * pair),
                y = x + (is_neox ? size / 2 : 1);
      const double angle = (double)frequencies[pair] * moved[row / KV_HEADS];
      expected[x] = (float)(k[x] * cos(angle) - k[y] * sin(angle));
      expected[y] = (float)(k[x] * sin(angle) + k[y] * cos(angle));
    }
  }
  params.k_cache = batched(new_tensor(k, TFA_FORMAT_F32, KEYS, KV_HEADS, DIM), 2);
  params.frequencies = new_memory(frequencies, size / 2 * sizeof(float));
  params.status_word = new_status_word();
  CHECK_OK(tfa_shift(&params));
  download(actual, params.k_cache);
  CHECK_CLOSE(actual, expected, KEYS * KV_WIDTH, 1e-5);
  return read_status(params.status_word);
}

static void shift_turns_the_chosen_keys(void) {
  const int32_t offsets[] = {-50, 0, 3, 17}, slots[] = {3, -1, 0, 4}, moved_by_slots[] = {3, 0, 0, -50};
  PARAMS(tfa_shift_params, params);
  params.offsets = new_memory(offsets, sizeof offsets);
  CHECK(check_shift(params, offsets) == 0);
  params.rope_start = 64;
  CHECK(check_shift(params, offsets) == 0);
  params.rope_style = TFA_ROPE_INTERLEAVED;
  params.rope_size = 32;
  CHECK(check_shift(params, offsets) == 0);
  params.index_type = TFA_INDEX_I32;
  params.count = 4;
  params.slots = new_memory(slots, sizeof slots);
  CHECK(check_shift(params, moved_by_slots) == TFA_ROW_OUT_OF_RANGE);
}

static void convert_goes_between_quantised_formats(void) {
  static float before[KV_VALUES], after[KV_VALUES];
  const tfa_tensor source = converted(tfa_encode, all_rows(k), TFA_FORMAT_TURBO4, DIM);
  download_decoded(before, source);
  download_decoded(after, converted(tfa_convert, source, TFA_FORMAT_Q8_0, DIM));
  CHECK_CLOSE(after, before, KV_VALUES, 8e-3);
  download_decoded(after, converted(tfa_convert, source, TFA_FORMAT_TURBO4, DIM));
  CHECK_CLOSE(after, before, KV_VALUES, 0);
}

int main(void) {
  fill_random(q, TOKENS * Q_WIDTH);
  fill_random(k, KV_VALUES);
  fill_random(v, KV_VALUES);
  pools_and_caches_serve_decode_and_ragged_batches();
#ifdef TEST_ON_GPU
  a_graph_follows_the_lengths();
#endif
  a_plan_needs_no_arrays();
  bad_values_on_the_device_are_reported();
  merged_parts_equal_the_whole();
  copied_pages_stand_in_for_their_sources();
  shift_turns_the_chosen_keys();
  convert_goes_between_quantised_formats();
  puts("serving: passed");
  return 0;
}
