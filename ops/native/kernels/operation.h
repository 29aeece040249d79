// A function that a plan names, applied to arrays of a compute type.
#pragma once

#include <functional>

#include "conversions.h"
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
    else if (reads == RECEXPORT_FLOAT64) of_doubles(name);
    else if (reads == RECEXPORT_INT64 || (reads == RECEXPORT_UINT64 && name != "cast")) of_integers(name);
    fields.require(bool(apply), "has an unknown function");
  }

  // For two operands of one type, the forms that give a result of this type without converting either.
  std::vector<Operation> shortcuts(const Fields& fields, int result) const {
    std::vector<Operation> found;
    const auto add = [&](int dtype, auto zero) {
      Operation own;
      own.reads = own.gives = dtype, own.of_any_type<decltype(zero)>(fields["function"].word());
      if (own.apply && own.gives == result) found.push_back(std::move(own));
    };
    add(RECEXPORT_BOOL, bool());
    if (reads != RECEXPORT_INT64) return found;
    add(RECEXPORT_INT64, int64_t()), add(RECEXPORT_INT32, std::int32_t()), add(RECEXPORT_UINT8, std::uint8_t());
    return found;
  }

 private:
  using Unsigned = std::uint64_t;

  void of_floats(const std::string& name) {
    if (name == "cast") arity = 1, gives = RECEXPORT_INT64, apply = cast<RECEXPORT_FLOAT32, RECEXPORT_INT64>;
    with_function(name, [&](auto count, auto function) { on_vectors<Floats>(count, function); });
  }

  void of_doubles(const std::string& name) {
    of_any_type<double>(name);
    with_function_of_doubles(name, [&](auto count, auto function) { on_vectors<Doubles>(count, function); });
  }

  template <class V, class Count, class Function>
  void on_vectors(Count count, Function function) {
    arity = count, apply = [=](void* out, const void* const* operands, int64_t size) {
      each_vector<V>(function, static_cast<char*>(out), operands, size, std::make_index_sequence<Count::value>{});
    };
  }

  template <class V, class Function, std::size_t... N>
  static void each_vector(Function function, char* out, const void* const* operands, int64_t count,
                          std::index_sequence<N...>) {
    const char* const from[] = {static_cast<const char*>(operands[N])...};
    const int64_t bytes = count * int64_t(sizeof(V{}[0]));
#pragma GCC unroll 2
    for (int64_t at = 0; at < bytes; at += sizeof(V)) {
      store(reinterpret_cast<float*>(out + at), Floats(function(read<V>(from[N] + at)...)));
    }
  }

  template <int From, int To>
  static void cast(void* out, const void* const* operands, int64_t count) {
    convert_quickly(operands[0], From, out, To, count);
  }

  // The functions that are the same in each type. A comparison gives a `Truth`, and a bool is read from any byte.
  template <class T, class Truth = std::uint8_t>
  void of_any_type(const std::string& name) {
    static constexpr bool kIsBool = std::is_same_v<T, bool>;
    using Stored = std::conditional_t<kIsBool, std::uint8_t, T>;
    const auto define = [&](const char* own, auto function) {
      constexpr bool kCompares = std::is_same_v<decltype(function(Stored(), Stored())), bool>;
      using Out = std::conditional_t<kCompares, Truth, Stored>;
      if (name != own) return;
      if (kCompares) gives = sizeof(Truth) == 1 ? RECEXPORT_BOOL : RECEXPORT_FLOAT32;
      apply = [=](void* out, const void* const* operands, int64_t count) {
        const auto *a = static_cast<const Stored*>(operands[0]), *b = static_cast<const Stored*>(operands[1]);
        const auto taken = [](Stored x) { return kIsBool ? std::min<Stored>(x, 1) : x; };
        for (int64_t at = 0; at < count; ++at) static_cast<Out*>(out)[at] = Out(function(taken(a[at]), taken(b[at])));
      };
    };
    using S = Stored;
    using W = Wrapping<S>;
    if constexpr (!kIsBool) {
      define("add", [](W x, W y) { return x + y; });
      define("sub", [](W x, W y) { return x - y; });
    }
    define("mul", [](W x, W y) { return x * y; });
    define("minimum", kLesser);
    define("maximum", kGreater);
    define("eq", [](S x, S y) { return x == y; });
    define("ne", [](S x, S y) { return x != y; });
    define("lt", [](S x, S y) { return x < y; });
    define("le", [](S x, S y) { return x <= y; });
    define("gt", [](S x, S y) { return x > y; });
    define("ge", [](S x, S y) { return x >= y; });
    if constexpr (std::is_integral_v<T>) {
      define("and", [](S x, S y) { return x & y; });
      define("or", [](S x, S y) { return x | y; });
      define("xor", [](S x, S y) { return x ^ y; });
    }
  }

  enum Rounding { toward_zero, down };

  // As in torch, the least integer over -1 wraps.
  template <Rounding How, bool Rest>
  static int64_t divided(int64_t a, int64_t b) {
    if (b == 0) refuse_division_by_zero();
    if (b == -1) return Rest ? 0 : int64_t(-Unsigned(a));
    const bool rounds_up = How == down && a % b != 0 && (a < 0) != (b < 0);
    return Rest ? a % b + rounds_up * b : a / b - rounds_up;
  }

  // Vectors divide only floats. Most ids have 31 bits, and float64 gives the quotient of those exactly.
  template <Rounding How, bool Rest>
  static void divide(void* out, const void* const* operands, int64_t count) {
    const auto *a = static_cast<const int64_t*>(operands[0]), *b = static_cast<const int64_t*>(operands[1]);
    auto* const to = static_cast<int64_t*>(out);
    Unsigned bits = 0;
    for (int64_t at = 0; at < count; ++at) bits |= a[at] | b[at] | (Unsigned(b[at]) - 1);
    if (bits >> 31) {
      for (int64_t at = 0; at < count; ++at) to[at] = divided<How, Rest>(a[at], b[at]);
      return;
    }
    for (int64_t at = 0; at < count; ++at) {
      const auto x = std::int32_t(a[at]), y = std::int32_t(b[at]), quotient = std::int32_t(double(x) / y);
      to[at] = Rest ? x - quotient * y : quotient;
    }
  }

  void of_integers(const std::string& name) {
    const auto define = [&](const char* own, auto function) {
      if (name != own) return;
      apply = [=](void* out, const void* const* operands, int64_t count) {
        const auto *a = static_cast<const int64_t*>(operands[0]), *b = static_cast<const int64_t*>(operands[1]);
        for (int64_t at = 0; at < count; ++at) static_cast<int64_t*>(out)[at] = int64_t(function(a[at], b[at]));
      };
    };
    using I = int64_t;
    of_any_type<I, float>(name);
    define("shift_left", [](Unsigned x, Unsigned y) { return y < 64 ? x << y : 0; });
    // By a shift without sign, which is all that vectors have before AVX-512.
    define("shift_right", [](I x, Unsigned y) {
      const Unsigned sign = -Unsigned(x < 0);
      return (((x ^ sign) >> (y & 63)) & -Unsigned(y < 64)) ^ sign;
    });
    if (name == "div" || name == "trunc_div") apply = divide<toward_zero, false>;
    if (name == "floor_div") apply = divide<down, false>;
    if (name == "fmod") apply = divide<toward_zero, true>;
    if (name == "remainder") apply = divide<down, true>;
    if (name == "cast") arity = 1, gives = RECEXPORT_FLOAT32, apply = cast<RECEXPORT_INT64, RECEXPORT_FLOAT32>;
    if (name == "abs") {
      arity = 1, apply = [](void* out, const void* const* operands, int64_t count) {
        const auto* a = static_cast<const I*>(operands[0]);
        for (int64_t at = 0; at < count; ++at) static_cast<I*>(out)[at] = a[at] < 0 ? I(-Unsigned(a[at])) : a[at];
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

}  // namespace
}  // namespace recexport
