#include "expression.h"

#include <cmath>
#include <cstdio>

#include "calls.h"

namespace recexport {
namespace {

[[noreturn]] void undefined() { bad_shapes("a size or a number overflows, or is divided by zero"); }

int64_t truncated(double x) {
  if (!(x >= -0x1p63 && x < 0x1p63)) bad_shapes("a float that is not finite, or is too large, is taken for an integer");
  return int64_t(x);
}

int64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0) undefined();
  int64_t result = 1;
  for (; exponent; exponent >>= 1) {
    if (exponent & 1 && __builtin_mul_overflow(result, base, &result)) undefined();
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) undefined();
  }
  return result;
}

// Python's round(x, digits), which rounds the exact decimal value, as printf does.
double rounded(double x, double digits) {
  if (!(digits < 324)) return x;
  if (digits < 0) return digits < -308 ? 0 * x : x - std::remainder(x, std::pow(10., -digits));
  char decimal[640];
  std::snprintf(decimal, sizeof decimal, "%.*f", int(digits), x);
  return std::strtod(decimal, nullptr);
}

// An expression as a value of no dimensions.
struct Scalar : Call {
  int64_t value;
  int dtype;
  Expression number;

  Scalar(const Fields& fields, Scope& scope)
      : value(scope.value(fields["value"])), dtype(dtype_from(fields["dtype"])), number(fields["number"], scope) {}

  void run(Frame& frame) const override {
    const double real = number.is_real() ? number.real(frame) : 0;
    const int64_t integer = number.is_real() ? 0 : number(frame);
    void* const to = frame.define(value, {nullptr, dtype, 0, {}}).data;
    if (number.is_real()) convert(&real, RECEXPORT_FLOAT64, to, dtype, 1);
    else convert(&integer, RECEXPORT_INT64, to, dtype, 1);
  }
};

}  // namespace

DEFINE_CALL(scalar, Scalar)

Expression::Expression(const Fields& fields, const Scope& scope, int depth) {
  fields.require(depth < 256, "is nested too deeply");
  if (fields.is_number()) {
    kind_ = Kind::number, number_ = fields.number(INT64_MIN, INT64_MAX);
  } else if (fields.has("float64_bits")) {
    kind_ = Kind::real_number, number_ = fields["float64_bits"].number(INT64_MIN, INT64_MAX), is_real_ = true;
  } else if (fields.has("element_of")) {
    kind_ = Kind::element, number_ = scope.value(fields["element_of"]);
    is_real_ = fields.has("is_float") && fields["is_float"].flag();
  } else if (fields.has("value")) {
    kind_ = Kind::size, number_ = scope.value(fields["value"]), dim_ = int(fields["dim"].index(RECEXPORT_MAX_RANK));
  } else {
    kind_ = Kind(fields["operator"].choice(
        {"add",  "sub", "mul",    "floordiv", "mod",   "min",  "max",   "pow",   "abs",   "where",   "eq",
         "ne",   "lt",  "le",     "gt",       "ge",    "and",  "or",    "xor",   "lshift", "rshift", "floor",
         "ceil", "trunc", "round", "float",   "truediv", "round_decimal", "sqrt", "exp",  "log",     "log2",
         "sin",  "cos", "tan",    "asin",     "acos",  "atan", "sinh",  "cosh",  "tanh",  "asinh"}));
    for (const Fields& each : fields["operands"].list()) {
      has_real_operand_ |= operands_.emplace_back(each, scope, depth + 1).is_real_;
    }
    fields.require(kind_ == Kind::where ? operands_.size() == 3 : !operands_.empty(), "lacks operands");
    is_real_ = kind_ >= Kind::to_float || (kind_ <= Kind::where && has_real_operand_);
  }
}

template <class T>
T Expression::element_as(const Frame& frame, int dtype) const {
  const Tensor& value = frame.at(number_);
  if (elements(value) != 1) bad_shapes(type_text(value), " is no number");
  T found;
  convert(value.data, value.dtype, &found, dtype, 1);
  return found;
}

int64_t Expression::integer(const Frame& frame) const {
  if (is_real_) return truncated(real(frame));
  if (kind_ == Kind::element) return element_as<int64_t>(frame, RECEXPORT_INT64);
  if (kind_ == Kind::where) return operands_[operands_[0](frame) ? 1 : 2](frame);
  if (has_real_operand_) {
    const double first = operands_[0].real(frame);
    return kind_ >= Kind::floor ? truncated(applied(first)) : compared(first, operands_.back().real(frame));
  }
  int64_t result = operands_[0](frame);
  if (kind_ == Kind::abs) return applied(result, 0);
  for (std::size_t at = 1; at < operands_.size(); ++at) result = applied(result, operands_[at](frame));
  return result;
}

double Expression::real(const Frame& frame) const {
  if (!is_real_) return double((*this)(frame));
  if (kind_ == Kind::real_number) return read<double>(&number_);
  if (kind_ == Kind::element) return element_as<double>(frame, RECEXPORT_FLOAT64);
  if (kind_ == Kind::where) return operands_[operands_[0](frame) ? 1 : 2].real(frame);
  double result = operands_[0].real(frame);
  if (operands_.size() == 1) return applied(result);
  for (std::size_t at = 1; at < operands_.size(); ++at) result = applied(result, operands_[at].real(frame));
  return result;
}

template <class T>
bool Expression::compared(T a, T b) const {
  switch (kind_) {
    case Kind::eq: return a == b;
    case Kind::ne: return a != b;
    case Kind::lt: return a < b;
    case Kind::le: return a <= b;
    case Kind::gt: return a > b;
    case Kind::ge: return a >= b;
    default: damaged("the plan gives an operator operands that it does not take");
  }
}

int64_t Expression::applied(int64_t a, int64_t b) const {
  int64_t result = 0;
  bool fails = false;
  switch (kind_) {
    case Kind::add: fails = __builtin_add_overflow(a, b, &result); break;
    case Kind::sub: fails = __builtin_sub_overflow(a, b, &result); break;
    case Kind::mul: fails = __builtin_mul_overflow(a, b, &result); break;
    case Kind::abs: fails = __builtin_mul_overflow(a, a < 0 ? -1 : 1, &result); break;
    case Kind::floordiv:
    case Kind::mod: {
      if (b == 0 || (a == INT64_MIN && b == -1)) undefined();
      const bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
      return kind_ == Kind::mod ? a % b + rounds_up * b : a / b - rounds_up;
    }
    case Kind::min: return std::min(a, b);
    case Kind::max: return std::max(a, b);
    case Kind::pow: return power(a, b);
    case Kind::both: return a & b;
    case Kind::either: return a | b;
    case Kind::differ: return a ^ b;
    case Kind::lshift: fails = __builtin_mul_overflow(a, power(2, b), &result); break;
    case Kind::rshift: fails = b < 0, result = a >> std::clamp<int64_t>(b, 0, 63); break;
    default: return compared(a, b);
  }
  if (fails) undefined();
  return result;
}

// Where Python raises for a division by zero or for an argument outside a function's domain, the request is refused.
double Expression::applied(double a, double b) const {
  switch (kind_) {
    case Kind::add: return a + b;
    case Kind::sub: return a - b;
    case Kind::mul: return a * b;
    case Kind::min: return std::min(a, b);
    case Kind::max: return std::max(a, b);
    case Kind::round_decimal: return rounded(a, b);
    case Kind::pow: {
      const double result = std::pow(a, b);
      if (!std::isfinite(result) && std::isfinite(a) && std::isfinite(b)) undefined();
      return result;
    }
    case Kind::truediv:
    case Kind::floordiv:
    case Kind::mod: {
      if (b == 0) undefined();
      if (kind_ == Kind::truediv) return a / b;
      const double rest = std::fmod(a, b);
      const bool rounds_up = rest != 0 && (rest < 0) != (b < 0);
      return kind_ == Kind::mod ? (rounds_up ? rest + b : rest) : std::nearbyint((a - rest) / b) - rounds_up;
    }
    default: return compared(a, b);
  }
}

double Expression::applied(double x) const {
  double result = x;
  switch (kind_) {
    case Kind::abs: return std::abs(x);
    case Kind::floor: return std::floor(x);
    case Kind::ceil: return std::ceil(x);
    case Kind::round: return std::nearbyint(x);
#define FUNCTION(name) \
  case Kind::name: result = std::name(x); break;
      FUNCTION(sqrt) FUNCTION(exp) FUNCTION(log) FUNCTION(log2) FUNCTION(sin) FUNCTION(cos) FUNCTION(tan)
      FUNCTION(asin) FUNCTION(acos) FUNCTION(atan) FUNCTION(sinh) FUNCTION(cosh) FUNCTION(tanh) FUNCTION(asinh)
#undef FUNCTION
    default: break;
  }
  if (!std::isfinite(result) && std::isfinite(x)) bad_shapes("a number is outside the domain of a function of `math`");
  return result;
}

}  // namespace recexport
