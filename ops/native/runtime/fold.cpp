#include "fold.h"

namespace recexport {
namespace {

double log_add_exp(double x, double y) {
  if (x == y && std::isinf(x)) return x;
  return std::max(x, y) + std::log1p(std::exp(-std::abs(x - y)));
}

}  // namespace

void fold_on_any_cpu(const Folding& how, int dtype, const void* source, void* result) {
  if (dtype == RECEXPORT_UINT64) return fold_arithmetic<std::uint64_t>(how, source, result);
  const auto each = [&](auto zero) {
    using T = decltype(zero);
    fold_with(how, static_cast<const T*>(source), static_cast<T*>(result), -double(INFINITY), log_add_exp);
  };
  dtype == RECEXPORT_FLOAT32 ? each(float()) : each(double());
}

}  // namespace recexport
