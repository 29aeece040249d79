// The types of elements, and conversions between them.
//
// Calls move elements of any type, but compute in four: float32, float64, int64 and uint64. Each other real type fits
// one of those exactly, so a plan widens its elements, computes, and narrows the result.
#pragma once

#include <array>

#include "errors.h"
#include "fields.h"
#include "integers.h"

namespace recexport {

constexpr int kDtypeCount = RECEXPORT_FLOAT8_E5M2FNUZ + 1;

inline int64_t element_size(int dtype) {
  static constexpr std::uint8_t sizes[kDtypeCount] = {4, 8, 4, 1, 8, 2, 2, 2, 1, 1, 2, 4, 8, 8, 16, 1, 1, 1, 1};
  return sizes[dtype];
}
inline bool is_floating(int dtype) {
  return dtype == RECEXPORT_FLOAT32 || (dtype >= RECEXPORT_FLOAT64 && dtype <= RECEXPORT_BFLOAT16) ||
         dtype >= RECEXPORT_FLOAT8_E4M3FN;
}
inline bool is_complex(int dtype) { return dtype == RECEXPORT_COMPLEX64 || dtype == RECEXPORT_COMPLEX128; }
inline bool is_integer(int dtype) { return !is_floating(dtype) && !is_complex(dtype) && dtype != RECEXPORT_BOOL; }
inline bool is_unsigned(int dtype) { return dtype >= RECEXPORT_UINT8 && dtype <= RECEXPORT_UINT64; }
inline bool is_index(int dtype) { return dtype == RECEXPORT_INT64 || dtype == RECEXPORT_INT32; }
inline bool is_compute_type(int dtype) {
  return dtype <= RECEXPORT_INT64 || dtype == RECEXPORT_FLOAT64 || dtype == RECEXPORT_UINT64;
}
const char* dtype_name(int dtype);
int dtype_from(const Fields& name);

// Calls `use` with a zero of this type, which must be a compute type.
template <class Use>
void with_compute_type(int dtype, Use use) {
  switch (dtype) {
    case RECEXPORT_FLOAT32: return use(float());
    case RECEXPORT_INT64: return use(int64_t());
    case RECEXPORT_FLOAT64: return use(double());
    case RECEXPORT_UINT64: return use(std::uint64_t());
    default: damaged("the plan computes in ", dtype_name(dtype));
  }
}

// Calls `use` with a zero of some type of this size, as which elements can be moved.
template <class Use>
void with_element(int64_t size, Use use) {
  switch (size) {
    case 1: return use(std::uint8_t());
    case 2: return use(std::uint16_t());
    case 4: return use(std::uint32_t());
    case 8: return use(std::uint64_t());
    default: return use(std::array<std::uint64_t, 2>());
  }
}

// The type in which sums and products of T wrap, as torch's do, where C++ would leave them undefined.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;

std::uint16_t to_half(float value);
float from_half(std::uint16_t bits);

ALWAYS_INLINE std::uint16_t to_bfloat(float value) {
  const auto word = read<std::uint32_t>(&value);
  return std::uint16_t((value != value ? 0x7fc00000 : word + 0x7fff + (word >> 16 & 1)) >> 16);
}
ALWAYS_INLINE float from_bfloat(std::uint16_t bits) {
  const std::uint32_t word = std::uint32_t(bits) << 16;
  return read<float>(&word);
}

// Converts as torch does on x86. Integers wrap. A float that int32 or int64 cannot hold becomes its least value, which
// no table takes as an id. A complex number loses its imaginary part.
void convert(const void* from, int from_dtype, void* to, int to_dtype, int64_t count);

}  // namespace recexport
