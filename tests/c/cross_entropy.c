// The fused linear cross entropy through the C API.
#include "harness.h"

enum { TOKENS = 5, CLASSES = 11, HIDDEN = 7 };

static float x[TOKENS * HIDDEN], w[CLASSES * HIDDEN], bias[CLASSES];
static const int64_t targets[TOKENS] = {3, 0, 10, 7, 3};
static const float weights[CLASSES] = {1, 2, 3, 0.5f, 1, 2, 3, 4, 1, 2, 3};
static const float upstream[TOKENS] = {0, 1, -2, 3, 0.5f};

typedef struct {
  float loss[TOKENS], dx[TOKENS * HIDDEN], dw[CLASSES * HIDDEN], db[CLASSES];
  int64_t predictions[TOKENS];
} results;

// Each token's own loss with every option, class 0 being ignored.
static results reference(const tfa_cross_entropy_params* params) {
  const double cap = params->softcap, smoothing = params->label_smoothing, z = params->z_loss;
  results expected;
  memset(&expected, 0, sizeof expected);
  for (int token = 0; token < TOKENS; token++) {
    expected.predictions[token] = -1;
    if (targets[token] == 0) continue;
    double logits[CLASSES], wanted[CLASSES], sum = 0, all_wanted = 0;
    int best = 0;
    for (int j = 0; j < CLASSES; j++) {
      logits[j] = bias[j];
      for (int i = 0; i < HIDDEN; i++) logits[j] += (double)x[token * HIDDEN + i] * w[j * HIDDEN + i];
      logits[j] = cap * tanh(logits[j] / cap);
      sum += exp(logits[j]);
      all_wanted += wanted[j] = weights[j] * ((1 - smoothing) * (j == targets[token]) + smoothing / CLASSES);
      if (logits[j] > logits[best]) best = j;
    }
    const double log_sum = log(sum), hit = exp(logits[targets[token]]) / sum;
    expected.predictions[token] = best;
    expected.loss[token] = (float)(hit * z * log_sum * log_sum);
    for (int j = 0; j < CLASSES; j++) {
      const double uncapped = (all_wanted + 2 * z * log_sum) * exp(logits[j]) / sum - wanted[j];
      const double factor = params->gradient_scale * upstream[token] * hit * (1 - pow(logits[j] / cap, 2));
      const float gradient = (float)(factor * uncapped);
      expected.loss[token] += (float)(hit * wanted[j] * (log_sum - logits[j]));
      expected.db[j] += gradient;
      for (int i = 0; i < HIDDEN; i++) {
        expected.dx[token * HIDDEN + i] += gradient * w[j * HIDDEN + i];
        expected.dw[j * HIDDEN + i] += gradient * x[token * HIDDEN + i];
      }
    }
  }
  return expected;
}

static tfa_cross_entropy_params loss_alone(void) {
  PARAMS(tfa_cross_entropy_params, params);
  params.x = new_tensor(x, TFA_FORMAT_F32, TOKENS, 1, HIDDEN);
  params.w = new_tensor(w, TFA_FORMAT_F32, CLASSES, 1, HIDDEN);
  params.targets = new_memory(targets, sizeof targets);
  params.loss = new_memory(NULL, TOKENS * sizeof(float));
  return params;
}

// Returns the first loss.
static float run(tfa_cross_entropy_params params, int products) {
  float loss;
  SIZED(tfa_loss_plan, plan);
  CHECK_OK(tfa_cross_entropy_plan(&params, &plan));
  CHECK(plan.chunks == 1 && plan.products == products);
  params.workspace = new_memory(NULL, plan.workspace_bytes);
  CHECK_OK(tfa_cross_entropy(&params));
  copy(&loss, params.loss.data, sizeof loss);
  return loss;
}

static void every_field_reaches_the_operator(void) {
  tfa_cross_entropy_params params = loss_alone();
  params.flags = TFA_LOSS_HAS_IGNORE_INDEX | TFA_LOSS_UPSTREAM_PER_TOKEN | TFA_LOSS_SCALE_BY_PROBABILITY |
                 TFA_LOSS_ACCUMULATE_IN_F32;
  params.bias = new_tensor(bias, TFA_FORMAT_F32, 1, 1, CLASSES);
  params.class_weights = new_memory(weights, sizeof weights);
  params.upstream = new_memory(upstream, sizeof upstream);
  params.reduction = TFA_REDUCTION_NONE;
  params.label_smoothing = 0.1f;
  params.softcap = 6;
  params.z_loss = 0.02f;
  params.gradient_scale = 4;
  params.dx = new_tensor(NULL, TFA_FORMAT_F32, TOKENS, 1, HIDDEN);
  params.dw = new_tensor(NULL, TFA_FORMAT_F32, CLASSES, 1, HIDDEN);
  params.db = new_tensor(NULL, TFA_FORMAT_F32, 1, 1, CLASSES);
  params.predictions = new_memory(NULL, sizeof targets);
  run(params, 3);

  results actual, expected = reference(&params);
  copy(actual.loss, params.loss.data, sizeof actual.loss);
  copy(actual.predictions, params.predictions.data, sizeof actual.predictions);
  download(actual.dx, params.dx);
  download(actual.dw, params.dw);
  download(actual.db, params.db);
  CHECK_CLOSE(actual.loss, expected.loss, TOKENS, 1e-5);
  CHECK_CLOSE(actual.dx, expected.dx, TOKENS * HIDDEN, 1e-5);
  CHECK_CLOSE(actual.dw, expected.dw, CLASSES * HIDDEN, 1e-5);
  CHECK_CLOSE(actual.db, expected.db, CLASSES, 1e-5);
  CHECK(memcmp(actual.predictions, expected.predictions, sizeof targets) == 0);
}

// With X at zero every class is as likely, and class 0 is predicted.
static void zeros_are_the_defaults(void) {
  const int64_t some_ignored[TOKENS] = {0, -100, 4, 5, 6};
  float accuracy, db[CLASSES];
  tfa_cross_entropy_params params = loss_alone();
  params.x = new_tensor(NULL, TFA_FORMAT_F32, TOKENS, 1, HIDDEN);
  params.targets = new_memory(some_ignored, sizeof some_ignored);
  params.accuracy = new_memory(NULL, sizeof accuracy);
  params.db = new_tensor(NULL, TFA_FORMAT_F32, 1, 1, CLASSES);
  CHECK(fabs(run(params, 1) - log((double)CLASSES)) < 1e-5);
  copy(&accuracy, params.accuracy.data, sizeof accuracy);
  download(db, params.db);
  CHECK(accuracy == 0.25f && fabs(db[1] - 1.0 / CLASSES) < 1e-6);

  params.reduction = TFA_REDUCTION_SUM;
  params.upstream = new_memory(upstream + 2, sizeof(float));
  CHECK(fabs(run(params, 1) - 4 * log((double)CLASSES)) < 1e-5);
  download(db, params.db);
  CHECK(fabs(db[1] + 8.0 / CLASSES) < 1e-6);

  params.flags = TFA_LOSS_HAS_GRADIENT_SCALE;
  run(params, 1);
  download(db, params.db);
  CHECK(db[1] == 0);
}

static void a_target_that_is_no_class_is_reported(void) {
  const int64_t faulty[TOKENS] = {1, 2, CLASSES, 3, 4};
  tfa_cross_entropy_params params = loss_alone();
  params.targets = new_memory(faulty, sizeof faulty);
  params.status_word = new_status_word();
  CHECK(isnan(run(params, 1)));
  CHECK(read_status(params.status_word) == TFA_ROW_OUT_OF_RANGE);
}

static void upstream_for_each_token_is_not_taken_as_a_scalar(void) {
  tfa_cross_entropy_params params = loss_alone();
  params.reduction = TFA_REDUCTION_NONE;
  params.upstream = new_memory(upstream, sizeof upstream);
  CHECK_REFUSED(tfa_cross_entropy(&params), TFA_INVALID, "TFA_LOSS_UPSTREAM_PER_TOKEN");
  params.upstream.bytes = sizeof(float);
  run(params, 1);
}

#define CHECK_BROKEN(field, value, text)                          \
  do {                                                            \
    tfa_cross_entropy_params broken = sound;                      \
    broken.field = value;                                         \
    CHECK_REFUSED(tfa_cross_entropy(&broken), TFA_INVALID, text); \
  } while (0)

static void bad_fields_are_refused(void) {
  const tfa_cross_entropy_params sound = loss_alone();
  CHECK_REFUSED(tfa_cross_entropy(NULL), TFA_INVALID, "params:");
  CHECK_REFUSED(tfa_cross_entropy_plan(&sound, NULL), TFA_INVALID, "plan:");
  CHECK_REFUSED(tfa_cross_entropy(&sound), TFA_INVALID, "workspace:");
  CHECK_BROKEN(flags, 32, "flags:");
  CHECK_BROKEN(reserved, 1, "reserved:");
  CHECK_BROKEN(reduction, 3, "reduction:");
  CHECK_BROKEN(ignore_index, -1, "TFA_LOSS_HAS_IGNORE_INDEX");
  CHECK_BROKEN(flags, TFA_LOSS_UPSTREAM_PER_TOKEN, "upstream:");
  CHECK_BROKEN(dw.data, sound.w.data, "dw:");
  CHECK_BROKEN(workspace_limit, 100, "workspace_limit:");
}

int main(void) {
  fill_random(x, TOKENS * HIDDEN);
  fill_random(w, CLASSES * HIDDEN);
  fill_random(bias, CLASSES);
  every_field_reaches_the_operator();
  zeros_are_the_defaults();
  a_target_that_is_no_class_is_reported();
  upstream_for_each_token_is_not_taken_as_a_scalar();
  bad_fields_are_refused();
  puts("cross_entropy: passed");
  return 0;
}
