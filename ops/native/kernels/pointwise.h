// Steps that compute each value from its own operands, or just move it. A boolean is 0 or 1.
#pragma once

#include <stdexcept>

#include "elementary.h"
#include "plan.h"

namespace recexport {

template <std::size_t Arity, class Function>
struct Map : Step {
  Function function;
  std::vector<int64_t> shape;
  std::vector<View> views;  // the operands, and then the result

  Map(Text& text, Function function) : function(function), shape(text.numbers()), views(text.parts<View>()) {}

  void run(const Tile& tile) const override { run(tile, std::make_index_sequence<Arity>{}); }

  template <std::size_t... N>
  void run(const Tile& tile, std::index_sequence<N...>) const {
    const int64_t count = shape.size() == 1 ? shape[0] * tile.rows : shape.back();
    const int64_t strides[] = {views[N].inner()..., views[Arity].inner()};
    const bool dense = ((strides[N] == 1) && ... && (strides[Arity] == 1));
    walk<Arity + 1>(tile, shape, int(shape.size()) - 1, {&views[N]..., &views[Arity]}, [&](auto at) {
      int64_t i = 0;
      for (; dense && i + kLanes <= count; i += kLanes) store(at[Arity] + i, function(load(at[N] + i)...));
      for (; i < count; i += kLanes) {
        const int lanes = lanes_at(i, count);
        const Floats result = function(load_strided(at[N] + i * strides[N], strides[N], lanes)...);
        store_strided(at[Arity] + i * strides[Arity], strides[Arity], result, lanes);
      }
    });
  }
};

ALWAYS_INLINE Floats truth(Ints mask) { return Floats(mask & Ints(splat(1.f))); }

inline std::unique_ptr<Step> map_step(Text& text) {
  using V = Floats;
  const std::string name = text.word();
#define FUNCTION(NAME, ARITY, PARAMETERS, VALUE)                             \
  if (name == NAME) {                                                        \
    const auto function = [] PARAMETERS { return VALUE; };                   \
    return std::make_unique<Map<ARITY, decltype(function)>>(text, function); \
  }
#define UNARY(NAME, VALUE) FUNCTION(NAME, 1, (V x), VALUE)
#define BINARY(NAME, VALUE) FUNCTION(NAME, 2, (V x, V y), VALUE)
#define BY_LANE(NAME) UNARY(#NAME, each_lane(x, [](float lane) { return std::NAME(lane); }))
  UNARY("copy", x)
  UNARY("neg", -x)
  UNARY("abs", magnitude(x))
  UNARY("relu", relu(x))
  UNARY("exp", exponential(x))
  UNARY("sigmoid", sigmoid(x))
  UNARY("silu", x * sigmoid(x))
  UNARY("tanh", hyperbolic_tangent(x))
  UNARY("erf", error_function(x))
  UNARY("gelu", 0.5f * x * (1.f + error_function(x * 0.70710678f)))
  UNARY("gelu_tanh", 0.5f * x * (1.f + hyperbolic_tangent(0.79788456f * (x + 0.044715f * x * x * x))))
  BY_LANE(sqrt)
  BY_LANE(log)
  BY_LANE(log1p)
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
#undef BY_LANE
#undef BINARY
#undef UNARY
#undef FUNCTION
  throw std::invalid_argument(name);
}

// Each sample's row of another tensor, by an index: the expansion of what was computed once for many.
struct GatherRows : Step {
  int64_t source;  // the argument with its address; its row count follows
  int64_t width;
  Integers index;
  View out;

  explicit GatherRows(Text& text) : source(text.number()), width(text.number()), index(text), out(text) {}

  void run(const Tile& tile) const override {
    const auto* rows = reinterpret_cast<const float*>(tile.arguments[source]);
    for (int64_t row = 0; row < tile.rows; ++row) {
      const int64_t from = index.at(tile.arguments, tile.first + row);
      if (from < 0 || from >= tile.arguments[source + 1]) throw Refused{};
      std::copy_n(rows + from * width, width, out.at(tile) + row * out.row_stride);
    }
  }
};

// Fixed places of each sample's values.
struct Pick : Step {
  std::vector<int64_t> places;
  View in, out;

  explicit Pick(Text& text) : places(text.numbers()), in(text), out(text) {}

  void run(const Tile& tile) const override {
    for (int64_t row = 0; row < tile.rows; ++row) {
      const float* from = in.at(tile) + row * in.row_stride;
      float* to = out.at(tile) + row * out.row_stride;
      for (int64_t place : places) *to++ = from[place];
    }
  }
};

}  // namespace recexport
