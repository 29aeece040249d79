// The loops that combine the elements along the middle dimension of an [outer, length, inner] array.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "array_functions.h"

namespace recexport {

struct Folding {
  // Those before `cumsum` give one element for each run, and the others one for each of its elements.
  enum Kind { sum, prod, amin, amax, cumsum, cumprod, cummin, cummax, logcumsumexp, softmax, safe_softmax } kind;
  int64_t outer, length, inner;

  bool reduces() const { return kind < cumsum; }
};

// The rare ones, as built once for every CPU: those of uint64, and `logcumsumexp`.
void fold_on_any_cpu(const Folding& how, int dtype, const void* from, void* to);

// Each file that includes these has its own copy, for its own instruction set.
namespace {

// Combines a run of neighbours in many partial totals, which vectors can hold. Their number is the same on every CPU.
template <class T, class Total, class Combine>
Total total_of_run(const T* from, int64_t length, Total total, Combine combine) {
  constexpr int kParts = 32;
  int64_t step = 0;
  if (std::is_floating_point_v<T> && length >= kParts) {  // compilers may reorder integers by themselves
    Total parts[kParts];
    for (int at = 0; at < kParts; ++at) parts[at] = combine(total, from[at]);
    for (step = kParts; step + kParts <= length; step += kParts) {
#pragma GCC unroll 1  // or GCC unrolls it before it would vectorize it
      for (int at = 0; at < kParts; ++at) parts[at] = combine(parts[at], from[step + at]);
    }
#pragma GCC unroll 5
    for (int half = kParts / 2; half; half /= 2) {
#pragma GCC unroll 1
      for (int at = 0; at < half; ++at) parts[at] = combine(parts[at], parts[at + half]);
    }
    total = parts[0];
  }
  for (; step < length; ++step) total = combine(total, from[step]);
  return total;
}

// Running totals of several runs at once, since each total waits for the one before.
template <int Runs, class T, class Total, class Combine>
void scan_runs(const T* from, T* to, int64_t length, Total neutral, Combine combine) {
  Total totals[Runs];
  std::fill_n(totals, Runs, neutral);
  for (int64_t step = 0; step < length; ++step) {
    for (int run = 0; run < Runs; ++run) {
      to[run * length + step] = T(totals[run] = combine(totals[run], from[run * length + step]));
    }
  }
}

template <class T, class Total, class Combine>
void fold_with(const Folding& how, const T* source, T* result, Total neutral, Combine combine) {
  constexpr int64_t kTogether = 256;
  const int64_t length = how.length, inner = how.inner;
  const bool reduces = how.reduces();
  if (inner == 1) {
    for (int64_t run = 0; run < how.outer; ++run) {
      const T* const from = source + run * length;
      if (reduces) result[run] = T(total_of_run(from, length, neutral, combine));
      else if (run + 3 < how.outer) scan_runs<4>(from, result + run * length, length, neutral, combine), run += 3;
      else scan_runs<1>(from, result + run * length, length, neutral, combine);
    }
    return;
  }
  for (int64_t block = 0; block < how.outer; ++block) {
    for (int64_t first = 0; first < inner; first += kTogether) {
      const T* from = source + block * length * inner + first;
      T* to = result + block * (reduces ? 1 : length) * inner + first;
      const int64_t count = std::min(kTogether, inner - first);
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

// amin, amax, cummin and cummax.
template <class T>
void fold_extremes(const Folding& how, const void* source, void* result) {
  using Limits = std::numeric_limits<T>;
  constexpr T most = Limits::has_infinity ? Limits::infinity() : Limits::max();
  constexpr T least = Limits::has_infinity ? -Limits::infinity() : Limits::min();
  const auto* const from = static_cast<const T*>(source);
  auto* const to = static_cast<T*>(result);
  if (how.kind % Folding::cumsum == Folding::amin) fold_with(how, from, to, most, kLesser);
  else fold_with(how, from, to, least, kGreater);
}

// The kinds up to `cummax`.
template <class T>
void fold_arithmetic(const Folding& how, const void* source, void* result) {
  using Total = std::conditional_t<std::is_integral_v<T>, std::uint64_t, double>;  // as in torch's running totals
  const auto* const from = static_cast<const T*>(source);
  auto* const to = static_cast<T*>(result);
  switch (how.kind % Folding::cumsum) {
    case Folding::sum: return fold_with(how, from, to, Total(0), [](Total x, Total y) { return x + y; });
    case Folding::prod: return fold_with(how, from, to, Total(1), [](Total x, Total y) { return x * y; });
    default: return fold_extremes<T>(how, source, result);
  }
}

}  // namespace
}  // namespace recexport
