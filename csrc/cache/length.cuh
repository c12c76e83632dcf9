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

// The position of the token that a row holds, or is next to hold. Rows past the last get one that no query
// sees.
DEVICE int position_in(int row, const CacheLength& length) {
  const int later = row - exact_row(length.recent_start);
  const int recent = length.recent_start + later + (later < 0 ? kRingTokens : 0);
  return row < kFirstTokens ? row : row < kExactRows ? recent : INT32_MAX;
}

DEVICE CacheLength appended(const CacheLength& length, const CacheAppendParams& params) {
  if (params.tokens > params.capacity - length.tokens) return {length.tokens, length.recent_start, true};
  const int tokens = length.tokens + params.tokens;
  const int aged = (tokens - kFirstTokens - kRecentTokens) / kRunTokens * kRunTokens;
  return {tokens, max(length.recent_start, params.moves_keys ? tokens : kFirstTokens + aged), false};
}

}  // namespace turbo_fattn
