// Combining the values along one dimension of a whole tensor.
#pragma once

#include "reductions.h"
#include "strided.h"

namespace recexport {
namespace {

// Into one value, a running total for each element, or a softmax. The dimension is the last, unless "dim" says.
struct Fold : Call {
  enum Kind { sum, prod, amin, amax, cumsum, cumprod, softmax, safe_softmax } kind;
  int64_t source, value, given_dim;

  Fold(const Fields& fields, Scope& scope)
      : kind(Kind(fields["function"].choice(
            {"sum", "prod", "amin", "amax", "cumsum", "cumprod", "softmax", "safe_softmax"}))),
        source(scope.value(fields["source"])), value(scope.value(fields["value"])),
        given_dim(fields.has("dim") ? fields["dim"].number() : -1) {}

  void run(Frame& frame) const override {
    const Tensor& from = frame.at(source);
    const int64_t dim = given_dim < 0 ? from.rank - 1 : given_dim;
    const bool is_float = from.dtype == RECEXPORT_FLOAT32;
    if (dim < 0 || dim >= from.rank || !(is_float || from.dtype == RECEXPORT_INT64) ||
        (kind >= softmax && (!is_float || dim + 1 < from.rank))) {
      damaged("the plan folds ", type_text(from));
    }
    const int64_t length = from.shape[dim];
    if (!length && (kind == amin || kind == amax)) {
      bad_shapes("it takes an extreme of nothing");
    }
    Tensor like = from;
    if (kind < cumsum) std::copy(from.shape + dim + 1, from.shape + from.rank, like.shape + dim), --like.rank;
    void* const to = frame.define(value, bounded(like)).data;
    if (!elements(like)) return;
    const int64_t outer = size_of(from, 0, dim), inner = size_of(from, dim + 1, from.rank);
    if (kind >= softmax) {
      for (int64_t row = 0; row < outer; ++row) {
        softmax_of(static_cast<const float*>(from.data) + row * length, static_cast<float*>(to) + row * length, length,
                   kind == safe_softmax);
      }
    } else if (is_float) {  // torch too keeps a running total in double
      fold<float, double>(from.data, to, outer, length, inner);
    } else {
      fold<int64_t, std::uint64_t>(from.data, to, outer, length, inner);
    }
  }

  template <class T, class Total>
  void fold(const void* source, void* result, int64_t outer, int64_t length, int64_t inner) const {
    const auto each = [&](auto neutral, auto combine) {
      constexpr int64_t kTogether = 64;
      for (int64_t block = 0; block < outer; ++block) {
        for (int64_t first = 0; first < inner; first += kTogether) {
          const T* from = static_cast<const T*>(source) + block * length * inner + first;
          T* to = static_cast<T*>(result) + block * (kind < cumsum ? 1 : length) * inner + first;
          const int64_t count = std::min(kTogether, inner - first);
          if (count == 1 && kind < cumsum) {
            auto total = neutral;
            for (int64_t step = 0; step < length; ++step) total = combine(total, from[step * inner]);
            *to = T(total);
            continue;
          }
          decltype(neutral) totals[kTogether];
          std::fill_n(totals, count, neutral);
          for (int64_t step = 0; step < length; ++step, from += inner) {
            for (int64_t at = 0; at < count; ++at) totals[at] = combine(totals[at], from[at]);
            if (kind >= cumsum) std::copy_n(totals, count, std::exchange(to, to + inner));
          }
          if (kind < cumsum) std::copy_n(totals, count, to);
        }
      }
    };
    using Limits = std::numeric_limits<T>;
    if (kind == sum || kind == cumsum) each(Total(0), [](Total x, Total y) { return x + y; });
    else if (kind == prod || kind == cumprod) each(Total(1), [](Total x, Total y) { return x * y; });
    else if (kind == amin)
      each(Limits::has_infinity ? Limits::infinity() : Limits::max(), [](T x, T y) { return x < y || x != x ? x : y; });
    else
      each(Limits::has_infinity ? -Limits::infinity() : Limits::min(),
           [](T x, T y) { return x > y || x != x ? x : y; });
  }
};

}  // namespace
}  // namespace recexport
