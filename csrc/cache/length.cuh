// Where a cache keeps each token. src/ops/cache.rs has the same rules.
#pragma once

#include "cache/params.h"
#include "ptx/warp.cuh"
#include "spec.cuh"

namespace turbo_fattn {

constexpr int kExactRows = kFirstTokens + kRingTokens;

DEVICE int exact_row(uint32_t position) {
  return position < kFirstTokens ? position : kFirstTokens + (position - kFirstTokens) % kRingTokens;
}

DEVICE CacheLength appended(const CacheLength& length, const CacheAppendParams& params) {
  if (params.tokens > params.capacity - length.tokens) return {length.tokens, length.recent_start, true};
  const int tokens = length.tokens + params.tokens;
  const int aged = (tokens - kFirstTokens - kRecentTokens) / kRunTokens * kRunTokens;
  return {tokens, max(length.recent_start, params.moves_keys ? tokens : kFirstTokens + aged), false};
}

}  // namespace turbo_fattn
