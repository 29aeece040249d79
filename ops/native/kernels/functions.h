// The functions of floats that plans name. A boolean is 0 or 1.
#pragma once

#include <string>

#include "elementary.h"

namespace recexport {
namespace {

ALWAYS_INLINE Floats truth(Ints mask) { return Floats(mask & Ints(splat(1.f))); }

// As Python rounds them.
inline float float_remainder(float x, float y) {
  const float rest = std::fmod(x, y);
  return rest != 0 && (y < 0) != (rest < 0) ? rest + y : rest;
}

inline float floor_quotient(float x, float y) {
  if (y == 0) return x / y;
  const float rest = std::fmod(x, y), quotient = (x - rest) / y - (rest != 0 && (y < 0) != (rest < 0));
  return quotient == 0 ? std::copysign(0.f, x / y) : std::floor(quotient) + (quotient - std::floor(quotient) > 0.5f);
}

// Calls `use(arity, function)`, with the arity as a type. Returns whether there is a function of this name.
template <class Use>
bool with_function(const std::string& name, Use use) {
  using V = Floats;
#define FUNCTION(NAME, ARITY, PARAMETERS, VALUE) \
  if (name == NAME) return use(std::integral_constant<std::size_t, ARITY>{}, [] PARAMETERS { return VALUE; }), true;
#define UNARY(NAME, VALUE) FUNCTION(NAME, 1, (V x), VALUE)
#define BINARY(NAME, VALUE) FUNCTION(NAME, 2, (V x, V y), VALUE)
  UNARY("copy", x)
  UNARY("neg", -x)
  UNARY("abs", magnitude(x))
  UNARY("relu", relu(x))
  UNARY("exp", exponential(x))
  UNARY("log", logarithm(x))
  UNARY("sqrt", square_root(x))
  UNARY("sigmoid", sigmoid(x))
  UNARY("silu", x / (1.f + bounded_exponential(-x)))
  UNARY("tanh", hyperbolic_tangent(x))
  UNARY("erf", error_function(x))
  UNARY("gelu", x * normal_distribution(x))
  UNARY("gelu_tanh", x / (1.f + bounded_exponential(x * (-1.59576912f - 0.0713548163f * x * x))))
  BINARY("add", x + y)
  BINARY("sub", x - y)
  BINARY("mul", x * y)
  BINARY("div", x / y)
  BINARY("maximum", maximum(x, y))
  BINARY("minimum", minimum(x, y))
  BINARY("prelu", select(x > 0.f, x, x * y))
  BINARY("eq", truth(x == y))
  BINARY("ne", truth(x != y))
  BINARY("lt", truth(x < y))
  BINARY("le", truth(x <= y))
  BINARY("gt", truth(x > y))
  BINARY("ge", truth(x >= y))
  FUNCTION("where", 3, (V x, V y, V z), select(x != 0.f, y, z))
  FUNCTION("muladd", 3, (V x, V y, V z), x * y + z)
#undef BINARY
#undef UNARY
#undef FUNCTION

  // The rarer ones go lane by lane through the C library.
  using Unary = float (*)(float);
  using Binary = float (*)(float, float);
  static const std::pair<const char*, Unary> unary[] = {
      {"log1p", log1pf}, {"expm1", expm1f}, {"log2", log2f},   {"log10", log10f},     {"sin", sinf},
      {"cos", cosf},     {"tan", tanf},     {"asin", asinf},   {"acos", acosf},       {"atan", atanf},
      {"sinh", sinhf},   {"cosh", coshf},   {"asinh", asinhf}, {"acosh", acoshf},     {"atanh", atanhf},
      {"floor", floorf}, {"ceil", ceilf},   {"trunc", truncf}, {"round", nearbyintf},
  };
  static const std::pair<const char*, Binary> binary[] = {
      {"pow", powf},
      {"atan2", atan2f},
      {"fmod", fmodf},
      {"remainder", float_remainder},
      {"floor_div", floor_quotient},
      {"trunc_div", [](float x, float y) { return std::trunc(x / y); }},
  };
  for (const auto& entry : unary) {
    if (name != entry.first) continue;
    use(std::integral_constant<std::size_t, 1>{}, [function = entry.second](V x) {
      for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane]);
      return x;
    });
    return true;
  }
  for (const auto& entry : binary) {
    if (name != entry.first) continue;
    use(std::integral_constant<std::size_t, 2>{}, [function = entry.second](V x, V y) {
      for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane], y[lane]);
      return x;
    });
    return true;
  }
  return false;
}

}  // namespace
}  // namespace recexport
