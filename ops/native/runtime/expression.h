// Arithmetic on the sizes of a call's values.
#pragma once

#include "frame.h"

namespace recexport {

// A number, a dimension of a value, a value's only element, or an operator of Python on others.
class Expression {
 public:
  Expression(const Fields& fields, const Scope& scope, int depth = 0) {
    fields.require(depth < 256, "is nested too deeply");
    if (fields.is_number()) {
      kind_ = number, number_ = fields.number(INT64_MIN, INT64_MAX);
    } else if (fields.has("element_of")) {
      kind_ = element, number_ = scope.value(fields["element_of"]);
    } else if (fields.has("value")) {
      kind_ = size, number_ = scope.value(fields["value"]), dim_ = int(fields["dim"].index(RECEXPORT_MAX_RANK));
    } else {
      kind_ = Kind(fields["operator"].choice(
          {"add", "sub", "mul", "floordiv", "mod", "min", "max", "eq", "ne", "lt", "le", "gt", "ge", "and", "or"}));
      for (const Fields& each : fields["operands"].list()) operands_.emplace_back(each, scope, depth + 1);
      fields.require(!operands_.empty(), "has no operands");
    }
  }

  int64_t operator()(const Frame& frame) const {
    if (kind_ == number) return number_;
    if (kind_ == element) {
      const Tensor& value = frame.at(number_);
      if (elements(value) != 1) bad_shapes(type_text(value), " is no number");
      int64_t found;
      convert(value.data, value.dtype, &found, RECEXPORT_INT64, 1);
      return found;
    }
    if (kind_ == size) {
      const Tensor& value = frame.at(number_);
      if (dim_ >= value.rank) damaged("the plan reads dimension ", dim_, " of ", type_text(value));
      return value.shape[dim_];
    }
    int64_t result = operands_[0](frame);
    for (std::size_t at = 1; at < operands_.size(); ++at) result = applied(result, operands_[at](frame));
    return result;
  }

 private:
  enum Kind { add, sub, mul, floordiv, mod, min, max, eq, ne, lt, le, gt, ge, both, either, number, size, element };

  int64_t applied(int64_t a, int64_t b) const {
    int64_t result = 0;
    bool fails = false;
    switch (kind_) {
      case add: fails = __builtin_add_overflow(a, b, &result); break;
      case sub: fails = __builtin_sub_overflow(a, b, &result); break;
      case mul: fails = __builtin_mul_overflow(a, b, &result); break;
      case floordiv:
      case mod: {
        if ((fails = b == 0 || a == INT64_MIN)) break;
        const bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
        return kind_ == mod ? a % b + rounds_up * b : a / b - rounds_up;
      }
      case min: return std::min(a, b);
      case max: return std::max(a, b);
      case eq: return a == b;
      case ne: return a != b;
      case lt: return a < b;
      case le: return a <= b;
      case gt: return a > b;
      case ge: return a >= b;
      case both: return a & b;
      default: return a | b;
    }
    if (fails) bad_shapes("a size overflows, or is divided by zero");
    return result;
  }

  Kind kind_;
  int64_t number_ = 0;
  int dim_ = 0;
  std::vector<Expression> operands_;
};

}  // namespace recexport
