// The loops that combine the elements along the middle dimension of an [outer, length, inner] array.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "dtypes.h"

namespace recexport {

struct Folding {
  // Those before `cumsum` give one element for each run, and the others one for each of its elements.
  enum Kind { sum, prod, amin, amax, cumsum, cumprod, cummin, cummax, logcumsumexp, softmax, safe_softmax } kind;
  int64_t outer, length, inner;

  bool reduces() const { return kind < cumsum; }
};

// Any kind in any compute type, as built once for every CPU. A softmax must have an `inner` of 1.
void fold_on_any_cpu(const Folding& how, int dtype, const void* from, void* to);

// Each file that includes these has its own copy, for its own instruction set.
namespace {

template <class T, class Total, class Combine>
void fold_with(const Folding& how, const T* source, T* result, Total neutral, Combine combine) {
  constexpr int64_t kTogether = 64;
  const int64_t length = how.length, inner = how.inner;
  const bool reduces = how.reduces();
  for (int64_t block = 0; block < how.outer; ++block) {
    for (int64_t first = 0; first < inner; first += kTogether) {
      const T* from = source + block * length * inner + first;
      T* to = result + block * (reduces ? 1 : length) * inner + first;
      const int64_t count = std::min(kTogether, inner - first);
      if (count == 1) {
        Total total = neutral;
        if (reduces) {
          for (int64_t step = 0; step < length; ++step) total = combine(total, from[step * inner]);
          *to = T(total);
        } else {
          for (int64_t step = 0; step < length; ++step)
            to[step * inner] = T(total = combine(total, from[step * inner]));
        }
        continue;
      }
      Total totals[kTogether];
      std::fill_n(totals, count, neutral);
      for (int64_t step = 0; step < length; ++step, from += inner) {
        for (int64_t at = 0; at < count; ++at) totals[at] = combine(totals[at], from[at]);
        if (!reduces) std::copy_n(totals, count, std::exchange(to, to + inner));
      }
      if (reduces) std::copy_n(totals, count, to);
    }
  }
}

// The kinds up to `cummax`.
template <class T>
void fold_arithmetic(const Folding& how, const void* source, void* result) {
  using Total = std::conditional_t<std::is_integral_v<T>, std::uint64_t, double>;  // as in torch's running totals
  using Limits = std::numeric_limits<T>;
  constexpr T most = Limits::has_infinity ? Limits::infinity() : Limits::max();
  constexpr T least = Limits::has_infinity ? -Limits::infinity() : Limits::min();
  const auto each = [&](auto neutral, auto combine) {
    fold_with(how, static_cast<const T*>(source), static_cast<T*>(result), neutral, combine);
  };
  switch (how.kind % Folding::cumsum) {
    case Folding::sum: return each(Total(0), [](Total x, Total y) { return x + y; });
    case Folding::prod: return each(Total(1), [](Total x, Total y) { return x * y; });
    case Folding::amin: return each(most, [](T x, T y) { return x < y || x != x ? x : y; });
    case Folding::amax: return each(least, [](T x, T y) { return x > y || x != x ? x : y; });
  }
}

}  // namespace
}  // namespace recexport
