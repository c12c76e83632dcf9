// The cache type, through its handle.
#define _POSIX_C_SOURCE 200809L
#include <unistd.h>

#include "harness.h"

enum { TOKENS = 500, HEADS = 2, DIM = 64, WIDTH = HEADS * DIM };

static float k[TOKENS * WIDTH], v[TOKENS * WIDTH];

static tfa_tensor rows(const float* values, int first, int count) {
  return new_tensor(values + first * WIDTH, TFA_FORMAT_F32, count, HEADS, DIM);
}

static tfa_cache_params description(void) {
  PARAMS(tfa_cache_params, params);
  params.kv_heads = HEADS, params.head_dim = DIM, params.capacity = TOKENS;
  // So large that a query which equals a key gets that key's value alone.
  params.scale = 1;
  return params;
}

static tfa_cache* filled_cache(int tokens) {
  const tfa_cache_params params = description();
  const tfa_tensor keys = rows(k, 0, tokens), values = rows(v, 0, tokens);
  tfa_cache* cache;
  CHECK_OK(tfa_cache_create(&params, &cache));
  CHECK_OK(tfa_cache_append(cache, &keys, &values));
  return cache;
}

static int64_t tokens_in(tfa_cache* cache) {
  SIZED(tfa_cache_info, info);
  CHECK_OK(tfa_cache_get_info(cache, &info));
  CHECK(info.capacity == TOKENS && info.bytes > 0 && info.workspace_bytes > 0);
  return info.tokens;
}

static double recall_error(tfa_cache* cache, int token) {
  const tfa_tensor q = rows(k, token, 1), out = new_tensor(NULL, TFA_FORMAT_F32, 1, HEADS, DIM);
  float recalled[WIDTH];
  CHECK_OK(tfa_cache_attend(cache, &q, &out));
  download(recalled, out);
  return relative_error(recalled, v + token * WIDTH, WIDTH);
}

static void tokens_are_recalled_until_they_are_dropped(void) {
  tfa_cache* cache = filled_cache(TOKENS);
  CHECK(recall_error(cache, 3) < 1e-3 && recall_error(cache, 400) < 1e-3 && recall_error(cache, 100) < 0.1);
  CHECK_OK(tfa_cache_truncate(cache, 400));
  CHECK(tokens_in(cache) == 400 && recall_error(cache, 400) > 0.5);

  // Frequencies of zero turn nothing.
  SIZED(tfa_cache_shift_params, shift);
  shift.keep = 4, shift.discard = 100, shift.frequencies = new_memory(NULL, DIM / 2 * sizeof(float));
  CHECK_OK(tfa_cache_shift(cache, &shift));
  CHECK(tokens_in(cache) == 300 && recall_error(cache, 103) > 0.5 && recall_error(cache, 104) < 0.1);

  uint32_t bits = 1;
  CHECK_OK(tfa_cache_clear(cache));
  CHECK_OK(tfa_cache_get_status_word(cache, &bits));
  CHECK(tokens_in(cache) == 0 && bits == 0);
  tfa_cache_destroy(cache);
}

static void a_loaded_cache_equals_the_saved_one(void) {
  char path[] = "/tmp/turbo-fattn-XXXXXX";
  tfa_cache *saved = filled_cache(450), *loaded = filled_cache(9);
  CHECK(close(mkstemp(path)) == 0);
  CHECK_REFUSED(tfa_cache_load(loaded, path), TFA_INVALID, "truncated");
  CHECK_OK(tfa_cache_save(saved, path));
  CHECK_OK(tfa_cache_load(loaded, path));
  CHECK(tokens_in(loaded) == 450 && recall_error(loaded, 100) == recall_error(saved, 100));
  CHECK(remove(path) == 0);
  CHECK_REFUSED(tfa_cache_load(loaded, path), TFA_IO_ERROR, path);
  tfa_cache_destroy(saved), tfa_cache_destroy(loaded);
}

static void bad_input_is_refused(void) {
  tfa_cache *cache = filled_cache(TOKENS), *other = cache;
  const tfa_tensor one = rows(k, 0, 1);
  CHECK_REFUSED(tfa_cache_append(cache, &one, &one), TFA_INVALID, "full");
  CHECK_REFUSED(tfa_cache_append(cache, &one, NULL), TFA_INVALID, "v: the pointer is null");
  CHECK_REFUSED(tfa_cache_attend(NULL, &one, &one), TFA_INVALID, "cache: the pointer is null");
  CHECK_REFUSED(tfa_cache_attend(cache, &one, &one), TFA_INVALID, "overlap");
  CHECK_REFUSED(tfa_cache_truncate(cache, -1), TFA_INVALID, "negative");
  CHECK_REFUSED(tfa_cache_save(cache, NULL), TFA_INVALID, "path");
  tfa_cache_params params = description();
  params.sink_count = 2;
  CHECK_REFUSED(tfa_cache_create(&params, &other), TFA_INVALID, "sinks");
  CHECK(other == NULL && tokens_in(cache) == TOKENS);
  tfa_cache_destroy(cache), tfa_cache_destroy(other);
}

int main(void) {
  fill_random(k, TOKENS * WIDTH);
  fill_random(v, TOKENS * WIDTH);
  tokens_are_recalled_until_they_are_dropped();
  a_loaded_cache_equals_the_saved_one();
  bad_input_is_refused();
  puts("cache: passed");
  return 0;
}
