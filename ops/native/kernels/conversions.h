// Converting arrays between types.
#pragma once

#include <cmath>

#include "dtypes.h"
#include "vector.h"

namespace recexport {
namespace {

// Before AVX-512, vectors convert only 32-bit integers, which most are. Returns whether all were.
template <class From, class To>
bool convert_small_numbers(const void* source, void* target, int64_t count) {
  const auto* __restrict from = static_cast<const From*>(source);
  auto* __restrict to = static_cast<To*>(target);
  std::conditional_t<std::is_integral_v<From>, std::uint64_t, int> is_wide = 0;
  for (int64_t at = 0; at < count; ++at) {
    if constexpr (std::is_integral_v<From>) is_wide |= (std::uint64_t(from[at]) + (1u << 31)) >> 32;
    else is_wide |= !(std::abs(from[at]) < 0x1p31f);
  }
  if (is_wide) return false;
  for (int64_t at = 0; at < count; ++at) to[at] = To(std::int32_t(from[at]));
  return true;
}

// `convert`, with the commonest pairs of types in this CPU's vectors.
inline void convert_quickly(const void* from, int from_dtype, void* to, int to_dtype, int64_t count) {
  const auto by = [&](auto source, auto function) {
    const auto* __restrict a = static_cast<const decltype(source)*>(from);
    auto* __restrict b = static_cast<decltype(function(source))*>(to);
    for (int64_t at = 0, end = count; at < end; ++at) b[at] = function(a[at]);
  };
  const auto each = [&](auto source, auto target, bool is_truth) {
    by(source, [=](auto x) { return is_truth ? decltype(target)(x != 0) : decltype(target)(x); });
  };
  const auto is = [&](int a, int b) { return from_dtype == a && to_dtype == b; };
#if defined(__F16C__) && defined(__AVX2__)
  for (; is(RECEXPORT_FLOAT16, RECEXPORT_FLOAT32) && count >= 8; count -= 8) {
    _mm256_storeu_ps(static_cast<float*>(to), _mm256_cvtph_ps(read<__m128i>(from)));
    from = static_cast<const char*>(from) + 16, to = static_cast<char*>(to) + 32;
  }
  for (; is(RECEXPORT_FLOAT32, RECEXPORT_FLOAT16) && count >= 8; count -= 8) {
    _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(read<__m256>(from), _MM_FROUND_TO_NEAREST_INT));
    from = static_cast<const char*>(from) + 32, to = static_cast<char*>(to) + 16;
  }
#endif
  if (is(RECEXPORT_FLOAT32, RECEXPORT_INT64) && convert_small_numbers<float, int64_t>(from, to, count)) return;
  if (is(RECEXPORT_INT64, RECEXPORT_FLOAT32) && convert_small_numbers<int64_t, float>(from, to, count)) return;
  if (is(RECEXPORT_BOOL, RECEXPORT_FLOAT32)) each(std::uint8_t(), float(), true);
  else if (is(RECEXPORT_BOOL, RECEXPORT_INT64)) each(std::uint8_t(), int64_t(), true);
  else if (is(RECEXPORT_FLOAT32, RECEXPORT_BOOL)) each(float(), std::uint8_t(), true);
  else if (is(RECEXPORT_INT64, RECEXPORT_BOOL)) each(int64_t(), std::uint8_t(), true);
  else if (is(RECEXPORT_FLOAT64, RECEXPORT_BOOL)) each(double(), std::uint8_t(), true);
  else if (is(RECEXPORT_INT32, RECEXPORT_INT64)) each(std::int32_t(), int64_t(), false);
  else if (is(RECEXPORT_INT64, RECEXPORT_INT32)) each(int64_t(), std::int32_t(), false);
  else if (is(RECEXPORT_UINT8, RECEXPORT_INT64)) each(std::uint8_t(), int64_t(), false);
  else if (is(RECEXPORT_INT64, RECEXPORT_UINT8)) each(int64_t(), std::uint8_t(), false);
  else if (is(RECEXPORT_INT8, RECEXPORT_FLOAT32)) each(std::int8_t(), float(), false);
  else if (is(RECEXPORT_FLOAT32, RECEXPORT_FLOAT64)) each(float(), double(), false);
  else if (is(RECEXPORT_FLOAT64, RECEXPORT_FLOAT32)) each(double(), float(), false);
  else if (is(RECEXPORT_BFLOAT16, RECEXPORT_FLOAT32)) by(std::uint16_t(), [](auto x) { return from_bfloat(x); });
  else if (is(RECEXPORT_FLOAT32, RECEXPORT_BFLOAT16)) by(float(), [](auto x) { return to_bfloat(x); });
  else convert(from, from_dtype, to, to_dtype, count);
}

}  // namespace
}  // namespace recexport
