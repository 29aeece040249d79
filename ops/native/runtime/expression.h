// Arithmetic on the sizes of a call's values, and on numbers that are read from them. plan/expressions.py writes it.
#pragma once

#include "frame.h"

namespace recexport {

// A number, a dimension of a value, a value's only element, or one of Python's operators on other expressions.
// As in Python, each is an integer or a float64. A truth value is 0 or 1.
class Expression {
 public:
  Expression(const Fields& fields, const Scope& scope, int depth = 0);

  // A float is truncated.
  int64_t operator()(const Frame& frame) const {
    if (kind_ == Kind::number) return number_;
    if (kind_ != Kind::size) return integer(frame);
    const Tensor& value = frame.at(number_);
    if (dim_ >= value.rank) damaged("the plan reads dimension ", dim_, " of ", type_text(value));
    return value.shape[dim_];
  }

  double real(const Frame& frame) const;
  bool is_real() const { return is_real_; }

 private:
  enum class Kind {
    // These give a float if an operand is one.
    add, sub, mul, floordiv, mod, min, max, pow, abs, where,
    // These give an integer.
    eq, ne, lt, le, gt, ge, both, either, differ, lshift, rshift, floor, ceil, trunc, round,
    // These give a float.
    to_float, truediv, round_decimal, sqrt, exp, log, log2, sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh,
    // These have no operands.
    number, real_number, size, element,
  };

  int64_t integer(const Frame& frame) const;
  template <class T>
  T element_as(const Frame& frame, int dtype) const;
  template <class T>
  bool compared(T a, T b) const;
  int64_t applied(int64_t a, int64_t b) const;
  double applied(double a, double b) const;
  double applied(double x) const;

  Kind kind_;
  bool is_real_ = false, has_real_operand_ = false;
  int64_t number_ = 0;  // the number, the bits of a float, or which value is read
  int dim_ = 0;
  std::vector<Expression> operands_;
};

}  // namespace recexport
