// A function that a plan names, applied to arrays of a compute type.
#pragma once

#include <functional>

#include "functions.h"
#include "tensor.h"

namespace recexport {
namespace {

class Operation {
 public:
  std::size_t arity = 2;
  int reads = RECEXPORT_FLOAT32, gives = RECEXPORT_FLOAT32;  // a comparison gives 0 or 1, in any type
  // The arrays have room for whole vectors. The result may be an operand of its own type.
  std::function<void(void* out, const void* const* operands, int64_t count)> apply;

  Operation() = default;
  explicit Operation(const Fields& fields) : reads(dtype_from(fields["in"])), gives(reads) {
    const std::string& name = fields["function"].word();
    if (const ArrayFunction found = array_function(name, reads); found.apply) arity = found.arity, apply = found.apply;
    else if (reads == RECEXPORT_FLOAT32) of_floats(name);
    else if (reads == RECEXPORT_INT64 || (reads == RECEXPORT_UINT64 && name != "cast")) of_integers(name);
    fields.require(bool(apply), "has an unknown function");
  }

 private:
  using Wrapping = std::uint64_t;

  void of_floats(const std::string& name) {
    if (name == "cast") arity = 1, gives = RECEXPORT_INT64, apply = cast<float, int64_t>;
    with_function(name, [&](auto count, auto function) {
      arity = count, apply = [=](void* out, const void* const* operands, int64_t size) {
        each_vector(function, static_cast<float*>(out), operands, size, std::make_index_sequence<count>{});
      };
    });
  }

  template <class Function, std::size_t... N>
  static void each_vector(Function function, float* out, const void* const* operands, int64_t count,
                          std::index_sequence<N...>) {
    const float* const from[] = {static_cast<const float*>(operands[N])...};
#pragma GCC unroll 2
    for (int64_t at = 0; at < count; at += kLanes) store(out + at, function(load(from[N] + at)...));
  }

  // Before AVX-512, vectors convert only 32-bit integers, which most are.
  template <class From, class To>
  static void cast(void* out, const void* const* operands, int64_t count) {
    const auto* __restrict from = static_cast<const From*>(operands[0]);
    auto* __restrict to = static_cast<To*>(out);
    std::conditional_t<std::is_integral_v<From>, Wrapping, int> is_wide = 0;
    for (int64_t at = 0; at < count; ++at) {
      if constexpr (std::is_integral_v<From>) is_wide |= (Wrapping(from[at]) + (1u << 31)) >> 32;
      else is_wide |= !(std::abs(from[at]) < 0x1p31f);
    }
    constexpr int from_dtype = std::is_integral_v<From> ? RECEXPORT_INT64 : RECEXPORT_FLOAT32;
    if (is_wide) return convert(from, from_dtype, to, RECEXPORT_INT64 + RECEXPORT_FLOAT32 - from_dtype, count);
    for (int64_t at = 0; at < count; ++at) to[at] = To(std::int32_t(from[at]));
  }

  enum Rounding { toward_zero, down };

  // As in torch, the least integer over -1 wraps.
  template <Rounding How, bool Rest>
  static int64_t divided(int64_t a, int64_t b) {
    if (b == 0) refuse_division_by_zero();
    if (b == -1) return Rest ? 0 : int64_t(-Wrapping(a));
    const bool rounds_up = How == down && a % b != 0 && (a < 0) != (b < 0);
    return Rest ? a % b + rounds_up * b : a / b - rounds_up;
  }

  void of_integers(const std::string& name) {
    const auto define = [&](const char* own, auto function) {
      using Found = decltype(function(0, 0));
      using Out = std::conditional_t<std::is_same_v<Found, bool>, float, int64_t>;
      if (name != own) return;
      if (!std::is_integral_v<Out>) gives = RECEXPORT_FLOAT32;
      apply = [=](void* out, const void* const* operands, int64_t count) {
        const auto *a = static_cast<const int64_t*>(operands[0]), *b = static_cast<const int64_t*>(operands[1]);
        for (int64_t at = 0; at < count; ++at) static_cast<Out*>(out)[at] = Out(function(a[at], b[at]));
      };
    };
    using I = int64_t;
    define("add", [](Wrapping x, Wrapping y) { return x + y; });
    define("sub", [](Wrapping x, Wrapping y) { return x - y; });
    define("mul", [](Wrapping x, Wrapping y) { return x * y; });
    define("minimum", [](I x, I y) { return x < y ? x : y; });
    define("maximum", [](I x, I y) { return x > y ? x : y; });
    define("and", [](I x, I y) { return x & y; });
    define("or", [](I x, I y) { return x | y; });
    define("xor", [](I x, I y) { return x ^ y; });
    define("shift_left", [](Wrapping x, Wrapping y) { return y < 64 ? x << y : 0; });
    define("shift_right", [](I x, Wrapping y) { return x >> std::min<Wrapping>(y, 63); });
    define("eq", [](I x, I y) { return x == y; });
    define("ne", [](I x, I y) { return x != y; });
    define("lt", [](I x, I y) { return x < y; });
    define("le", [](I x, I y) { return x <= y; });
    define("gt", [](I x, I y) { return x > y; });
    define("ge", [](I x, I y) { return x >= y; });
    const auto truncated = [](I x, I y) { return divided<toward_zero, false>(x, y); };
    define("div", truncated);
    define("trunc_div", truncated);
    define("floor_div", [](I x, I y) { return divided<down, false>(x, y); });
    define("fmod", [](I x, I y) { return divided<toward_zero, true>(x, y); });
    define("remainder", [](I x, I y) { return divided<down, true>(x, y); });
    if (name == "cast") arity = 1, gives = RECEXPORT_FLOAT32, apply = cast<int64_t, float>;
    if (name == "abs") {
      arity = 1, apply = [](void* out, const void* const* operands, int64_t count) {
        const auto* a = static_cast<const I*>(operands[0]);
        for (int64_t at = 0; at < count; ++at) static_cast<I*>(out)[at] = a[at] < 0 ? I(-Wrapping(a[at])) : a[at];
      };
    }
    if (name == "where") {
      arity = 3, apply = [](void* out, const void* const* operands, int64_t count) {
        const auto *a = static_cast<const I*>(operands[0]), *b = static_cast<const I*>(operands[1]),
                   *c = static_cast<const I*>(operands[2]);
        for (int64_t at = 0; at < count; ++at) static_cast<I*>(out)[at] = c[at] ^ ((b[at] ^ c[at]) & -I(a[at] != 0));
      };
    }
  }
};

// `convert`, with the commonest pairs of types in this CPU's vectors.
inline void convert_quickly(const void* from, int from_dtype, void* to, int to_dtype, int64_t count) {
  const auto each = [&](auto source, auto target, bool is_truth) {
    const auto* __restrict a = static_cast<const decltype(source)*>(from);
    auto* __restrict b = static_cast<decltype(target)*>(to);
    for (int64_t at = 0; at < count; ++at) b[at] = is_truth ? decltype(target)(a[at] != 0) : decltype(target)(a[at]);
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
  else convert(from, from_dtype, to, to_dtype, count);
}

}  // namespace
}  // namespace recexport
