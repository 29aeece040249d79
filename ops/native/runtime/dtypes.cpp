#include "dtypes.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "hosted.h"
#include "integers.h"

namespace recexport {
namespace {

const std::initializer_list<std::string_view> kNames = {
    "float32",     "int64",           "int32",          "bool",   "float64", "float16",   "bfloat16",   "int16",
    "int8",        "uint8",           "uint16",         "uint32", "uint64",  "complex64", "complex128", "float8_e4m3fn",
    "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"};

ALWAYS_INLINE std::uint32_t bits_of(float value) { return read<std::uint32_t>(&value); }
ALWAYS_INLINE float float_of(std::uint32_t bits) { return read<float>(&bits); }

// What a small float's format has beside finite numbers.
enum class Specials {
  ieee,             // infinities and NaNs, under the highest exponent
  nan_only,         // "fn": a NaN, whose bits are all ones
  nan_for_negative  // "fnuz": a NaN in place of -0
};

// A float with fewer bits of exponent than float32. It rounds to nearest even, and overflows to infinity or else NaN.
template <class Word, int kExponentBits, Specials kSpecials>
struct SmallFloat {
  static constexpr bool kIsIeee = kSpecials == Specials::ieee, kHasOneZero = kSpecials == Specials::nan_for_negative;
  static constexpr int kSignBit = 8 * sizeof(Word) - 1, kFractionBits = kSignBit - kExponentBits;
  static constexpr int kDropped = 23 - kFractionBits, kBias = (1 << (kExponentBits - 1)) - 1 + kHasOneZero;
  static constexpr std::uint32_t kSign = 1u << kSignBit, kRebias = std::uint32_t(127 - kBias) << 23;
  // The magnitude that follows the largest finite one.
  static constexpr std::uint32_t kOverflow = kIsIeee ? kSign - (1u << kFractionBits) : kSign - !kHasOneZero;
  // A float32 whose last bit is worth our least subnormal, so that adding it rounds to a multiple of that.
  static constexpr std::uint32_t kSubnormals = kRebias + ((kDropped + 1u) << 23);

  Word bits;

  explicit SmallFloat(float value) {
    const std::uint32_t word = bits_of(value), size = word & 0x7fffffff;
    const std::uint32_t normal = (size - kRebias + (1u << (kDropped - 1)) - 1 + (size >> kDropped & 1)) >> kDropped;
    const std::uint32_t subnormal = bits_of(float_of(size) + float_of(kSubnormals)) - kSubnormals;
    std::uint32_t own = std::min(size < kRebias + (1u << 23) ? subnormal : normal, kOverflow);
    if (kIsIeee) own |= size > 0x7f800000 ? 1u << (kFractionBits - 1) : 0;
    bits = Word(kHasOneZero && !own ? 0 : own | (word >> 31 << kSignBit));
  }

  float value() const {
    const std::uint32_t size = bits & (kSign - 1);
    const std::uint32_t subnormal = bits_of(float_of(kSubnormals + size) - float_of(kSubnormals));
    std::uint32_t word = size >> kFractionBits ? (size << kDropped) + kRebias : subnormal;
    if (kIsIeee) word |= size >= kOverflow ? 0x7f800000 : 0;
    else word = (kHasOneZero ? bits : size) == kOverflow ? 0x7fc00000 : word;
    return float_of(word | std::uint32_t(bits) >> kSignBit << 31);
  }
};
using Half = SmallFloat<std::uint16_t, 5, Specials::ieee>;

struct BFloat {
  std::uint16_t bits;
  explicit BFloat(float value) : bits(to_bfloat(value)) {}
  float value() const { return from_bfloat(bits); }
};

// Any byte is a valid one.
struct Boolean {
  std::uint8_t byte;
  int value() const { return byte != 0; }
};

template <class Part>
struct Complex {
  Part real, imaginary;
};
template <class T>
constexpr bool kIsComplex = std::is_same_v<T, Complex<float>> || std::is_same_v<T, Complex<double>>;

template <class To, class From>
ALWAYS_INLINE To converted(From from) {
  if constexpr (kIsComplex<From>) {
    if constexpr (kIsComplex<To>) return {decltype(To::real)(from.real), decltype(To::real)(from.imaginary)};
    else if constexpr (std::is_same_v<To, Boolean>) return {from.real != 0 || from.imaginary != 0};
    else return converted<To>(from.real);
  } else if constexpr (std::is_class_v<From>) {
    return converted<To>(from.value());
  } else if constexpr (kIsComplex<To>) {
    return {decltype(To::real)(from), 0};
  } else if constexpr (std::is_same_v<To, Boolean>) {
    return {from != 0};
  } else if constexpr (std::is_class_v<To>) {
    return To(float(from));  // torch too rounds a float64 twice
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Wide = std::conditional_t<sizeof(To) == 8 || std::is_same_v<To, std::uint32_t>, int64_t, std::int32_t>;
    constexpr Wide least = std::numeric_limits<Wide>::min();
    if (std::is_same_v<To, std::uint64_t> && from >= From(0x1p63)) return from < From(0x1p64) ? To(from) : 0;
    return To(std::abs(from) < -From(least) ? Wide(from) : least);
  } else {
    return To(from);
  }
}

// Calls `use` with a null pointer to this type of element.
template <class Use>
void with_type(int dtype, Use use) {
  using Byte = std::uint8_t;
  switch (dtype) {
    case RECEXPORT_FLOAT32: return use(static_cast<float*>(nullptr));
    case RECEXPORT_INT64: return use(static_cast<int64_t*>(nullptr));
    case RECEXPORT_INT32: return use(static_cast<std::int32_t*>(nullptr));
    case RECEXPORT_BOOL: return use(static_cast<Boolean*>(nullptr));
    case RECEXPORT_FLOAT64: return use(static_cast<double*>(nullptr));
    case RECEXPORT_FLOAT16: return use(static_cast<Half*>(nullptr));
    case RECEXPORT_BFLOAT16: return use(static_cast<BFloat*>(nullptr));
    case RECEXPORT_INT16: return use(static_cast<std::int16_t*>(nullptr));
    case RECEXPORT_INT8: return use(static_cast<std::int8_t*>(nullptr));
    case RECEXPORT_UINT8: return use(static_cast<Byte*>(nullptr));
    case RECEXPORT_UINT16: return use(static_cast<std::uint16_t*>(nullptr));
    case RECEXPORT_UINT32: return use(static_cast<std::uint32_t*>(nullptr));
    case RECEXPORT_UINT64: return use(static_cast<std::uint64_t*>(nullptr));
    case RECEXPORT_COMPLEX64: return use(static_cast<Complex<float>*>(nullptr));
    case RECEXPORT_COMPLEX128: return use(static_cast<Complex<double>*>(nullptr));
    case RECEXPORT_FLOAT8_E4M3FN: return use(static_cast<SmallFloat<Byte, 4, Specials::nan_only>*>(nullptr));
    case RECEXPORT_FLOAT8_E5M2: return use(static_cast<SmallFloat<Byte, 5, Specials::ieee>*>(nullptr));
    case RECEXPORT_FLOAT8_E4M3FNUZ: return use(static_cast<SmallFloat<Byte, 4, Specials::nan_for_negative>*>(nullptr));
    case RECEXPORT_FLOAT8_E5M2FNUZ: return use(static_cast<SmallFloat<Byte, 5, Specials::nan_for_negative>*>(nullptr));
  }
}

// The widest of its kind, which holds each element of the others.
template <class T>
constexpr bool kIsWide = std::is_floating_point_v<T> || (std::is_integral_v<T> && sizeof(T) == 8) || sizeof(T) == 16;

// Two narrow types have no loop of their own, which would double the library's.
void convert_by_way_of_a_wide_type(const char* from, int from_dtype, char* to, int to_dtype, int64_t count) {
  constexpr int64_t kChunk = 256;
  alignas(16) char chunk[kChunk * 16];
  const int wide = is_complex(from_dtype)    ? RECEXPORT_COMPLEX128
                   : is_floating(from_dtype) ? RECEXPORT_FLOAT32
                                             : RECEXPORT_INT64;
  for (int64_t first = 0; first < count; first += kChunk) {
    const int64_t some = std::min(kChunk, count - first);
    convert(from + first * element_size(from_dtype), from_dtype, chunk, wide, some);
    convert(chunk, wide, to + first * element_size(to_dtype), to_dtype, some);
  }
}

}  // namespace

const char* dtype_name(int dtype) { return kNames.begin()[dtype].data(); }
int dtype_from(const Fields& name) { return name.choice(kNames); }

std::uint16_t to_half(float value) { return Half(value).bits; }
float from_half(std::uint16_t bits) {
  Half half(0.f);
  half.bits = bits;
  return half.value();
}

void convert(const void* from, int from_dtype, void* to, int to_dtype, int64_t count) {
  if (count == 0) return;
  if (from_dtype == to_dtype) return void(std::memmove(to, from, count * element_size(to_dtype)));
  with_type(from_dtype, [&](auto* source_type) {
    with_type(to_dtype, [&](auto* target_type) {
      using From = std::remove_pointer_t<decltype(source_type)>;
      using To = std::remove_pointer_t<decltype(target_type)>;
      if constexpr (kIsWide<From> || kIsWide<To>) {
        const auto* const source = static_cast<const From*>(from);
        auto* const target = static_cast<To*>(to);
        for (int64_t i = 0, end = count; i < end; ++i) target[i] = converted<To>(source[i]);
      } else {
        convert_by_way_of_a_wide_type(static_cast<const char*>(from), from_dtype, static_cast<char*>(to), to_dtype,
                                      count);
      }
    });
  });
}

}  // namespace recexport

void recexport_hosted_convert(const void* from, int32_t from_dtype, void* to, int32_t to_dtype, size_t count) {
  recexport::convert(from, from_dtype, to, to_dtype, int64_t(count));
}
