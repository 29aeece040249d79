// The pointwise functions that are built once, for any CPU: the special functions, the rarer ones of float64 and int64,
// and those of uint64 that differ from int64's. kernels/functions.h and kernels/operation.h have the others.
#pragma once

#include "dtypes.h"

namespace recexport {

// Its operands and its result are dense arrays of one type. A comparison gives 0 or 1. The result may be an operand.
struct ArrayFunction {
  std::size_t arity = 0;
  void (*apply)(void* out, const void* const* operands, int64_t count) = nullptr;
};

// `apply` is null if there is no function of this name for the type.
ArrayFunction array_function(std::string_view name, int dtype);

// `minimum` and `maximum` of two numbers, which a NaN goes through. They have no branch, so that loops vectorize.
constexpr auto kLesser = [](auto x, auto y) { return ((x < y) | (x != x)) ? x : y; };
constexpr auto kGreater = [](auto x, auto y) { return ((x > y) | (x != x)) ? x : y; };

[[noreturn]] inline void refuse_division_by_zero() { bad_input("the batch makes the model divide an integer by zero"); }

}  // namespace recexport
