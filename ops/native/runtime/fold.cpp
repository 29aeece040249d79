#include "fold.h"

namespace recexport {
namespace {

double log_add_exp(double x, double y) {
  if (x == y && std::isinf(x)) return x;
  return std::max(x, y) + std::log1p(std::exp(-std::abs(x - y)));
}

template <class T>
void softmax_of_row(const T* from, T* to, int64_t length, bool is_safe) {
  const T peak = *std::max_element(from, from + length);
  const bool is_masked = is_safe && std::all_of(from, from + length, [](T x) { return x == -INFINITY; });
  T total = 0;
  for (int64_t at = 0; at < length; ++at) total += to[at] = std::exp(from[at] - peak);
  for (int64_t at = 0; at < length; ++at) to[at] = is_masked ? 0 : to[at] / total;
}

}  // namespace

void fold_on_any_cpu(const Folding& how, int dtype, const void* source, void* result) {
  with_compute_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    if (how.kind <= Folding::cummax) return fold_arithmetic<T>(how, source, result);
    if constexpr (std::is_floating_point_v<T>) {
      const auto* const from = static_cast<const T*>(source);
      auto* const to = static_cast<T*>(result);
      if (how.kind == Folding::logcumsumexp) return fold_with(how, from, to, -double(INFINITY), log_add_exp);
      for (int64_t row = 0; row < how.outer; ++row) {
        softmax_of_row(from + row * how.length, to + row * how.length, how.length, how.kind == Folding::safe_softmax);
      }
    }
  });
}

}  // namespace recexport
