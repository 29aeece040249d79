// Steps that compute each value from its own operands, or just move it. A boolean is 0 or 1.
#pragma once

#include "elementary.h"
#include "step.h"

namespace recexport {
namespace {

template <std::size_t Arity, class Function>
struct Map : Step {
  Function function;
  Loops shape;
  std::vector<View> views;  // the operands, and then the result

  Map(const Fields& fields, const StepScope& scope, Function function)
      : function(function), shape(loops_from(fields["shape"])) {
    for (const Fields& operand : fields["operands"].list()) views.emplace_back(operand, scope, Access::read, shape);
    fields.require(views.size() == Arity, "has the wrong number of operands");
    views.emplace_back(fields["out"], scope, Access::write, shape);
  }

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

inline std::unique_ptr<Step> map_step(const Fields& fields, const StepScope& scope) {
  using V = Floats;
  const std::string& name = fields["function"].word();
#define FUNCTION(NAME, ARITY, PARAMETERS, VALUE)                                      \
  if (name == NAME) {                                                                 \
    const auto function = [] PARAMETERS { return VALUE; };                            \
    return std::make_unique<Map<ARITY, decltype(function)>>(fields, scope, function); \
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
  fields.refuse("has the unknown function " + name);
}

// Each sample's row of another tensor, by an index: the expansion of what was computed once for many.
struct GatherRows : Step {
  int64_t source, index, width;
  View out;

  GatherRows(const Fields& fields, const StepScope& scope)
      : source(scope.function.value(fields["source"])), index(scope.function.value(fields["index"])),
        width(fields["width"].number(1)), out(fields["out"], scope, Access::write, {1}, {{width}}) {}

  int64_t prepare(const Frame& frame, int64_t rows) const override {
    const Tensor& from = frame.at(source);
    if (frame.indices(index, 1).shape[0] != rows || from.rank == 0 || elements(from) / width != from.shape[0]) {
      bad_input("the batch does not fit the model's shapes: it repeats rows of ", type_text(from));
    }
    return 0;
  }

  void run(const Tile& tile) const override {
    const Tensor& from = tile.values[source];
    const int64_t pitch = width * element_size(from.dtype);
    for (int64_t row = 0; row < tile.rows; ++row) {
      const int64_t chosen = index_at(tile.values[index], tile.first + row);
      if (chosen < 0 || chosen >= from.shape[0]) {
        bad_input("index ", chosen, " at position ", tile.first + row, " is outside its ", from.shape[0], " rows");
      }
      const char* values = static_cast<const char*>(from.data) + chosen * pitch;
      float* to = out.at(tile) + row * out.row_stride;
      if (from.dtype == RECEXPORT_FLOAT32) std::memmove(to, values, pitch);
      else convert(values, from.dtype, to, RECEXPORT_FLOAT32, width);
    }
  }
};

// Fixed places of each sample's values.
struct Pick : Step {
  std::vector<int64_t> places;
  View in, out;

  Pick(const Fields& fields, const StepScope& scope)
      : places(fields["places"].numbers()),
        in(fields["source"], scope, Access::read, {1},
           {{places.empty() ? 1 : 1 + *std::max_element(places.begin(), places.end())}}),
        out(fields["out"], scope, Access::write, {1}, {{std::max<int64_t>(places.size(), 1)}}) {}

  void run(const Tile& tile) const override {
    for (int64_t row = 0; row < tile.rows; ++row) {
      const float* from = in.at(tile) + row * in.row_stride;
      float* to = out.at(tile) + row * out.row_stride;
      for (int64_t place : places) *to++ = from[place];
    }
  }
};

}  // namespace
}  // namespace recexport
