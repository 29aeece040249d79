// Steps that compute each value from its own operands, or just move it.
#pragma once

#include "functions.h"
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
    const int64_t count = last_loop(tile, shape);
    const int64_t strides[] = {views[N].inner()..., views[Arity].inner()};
    const bool dense = ((strides[N] == 1) && ...), repeats = ((strides[N] <= 1) && ...);
    const auto each_run = [&](auto visit) {
      walk<Arity + 1>(tile, shape, int(shape.size()) - 1, {&views[N]..., &views[Arity]}, visit);
    };
    if (strides[Arity] == 1 && dense && kLanes == 16 && count == 8) {
      // A common width of heads. Masked moves would reach into the next run, and wait for its store.
      each_run([&](auto at) { store(at[Arity], function(load(at[N], 8)...), 8); });
    } else if (strides[Arity] == 1 && dense) {
      each_run([&](auto at) {
        for_each_vector(
            count, [&](int64_t i, int lanes) { store(at[Arity] + i, function(load(at[N] + i, lanes)...), lanes); });
      });
    } else if (strides[Arity] == 1 && repeats) {
      each_run([&](auto at) {
        const Floats repeated[] = {splat(*at[N])...};
        for_each_vector(count, [&](int64_t i, int lanes) {
          store(at[Arity] + i, function((strides[N] ? load(at[N] + i, lanes) : repeated[N])...), lanes);
        });
      });
    } else {
      each_run([&](auto at) {
        for (int64_t i = 0; i < count; i += kLanes) {
          const int lanes = lanes_at(i, count);
          const Floats result = function(load_strided(at[N] + i * strides[N], strides[N], lanes)...);
          store_strided(at[Arity] + i * strides[Arity], strides[Arity], result, lanes);
        }
      });
    }
  }
};

// A copy whose last two loops are swapped in the source.
struct Transpose : Step {
  Loops shape;
  View in, out;

  Transpose(const Fields& fields, const StepScope& scope)
      : shape(loops_from(fields["shape"])), in(fields["operands"].list()[0], scope, Access::read, shape),
        out(fields["out"], scope, Access::write, shape) {}

  bool applies() const {
    const std::size_t rank = shape.size();
    return rank > 2 && in.strides[rank - 2] == 1 && out.inner() == 1 && std::min(shape[rank - 2], shape[rank - 1]) >= 3;
  }

  void run(const Tile& tile) const override {
    const int rank = int(shape.size());
    walk<2>(tile, shape, rank - 2, {&in, &out}, [&](auto at) {
      transpose(at[0], in.inner(), at[1], out.strides[rank - 2], shape[rank - 1], shape[rank - 2]);
    });
  }
};

inline std::unique_ptr<Step> map_step(const Fields& fields, const StepScope& scope) {
  const std::string& name = fields["function"].word();
  if (name == "copy" && fields["operands"].list().size() == 1) {
    if (auto step = std::make_unique<Transpose>(fields, scope); step->applies()) return step;
  }
  std::unique_ptr<Step> step;
  with_function(name, [&](auto arity, auto function) {
    step = std::make_unique<Map<decltype(arity)::value, decltype(function)>>(fields, scope, function);
  });
  if (!step) fields.refuse("has the unknown function " + name);
  return step;
}

// Rows of another tensor, by `count` indices for each sample. With a "fill", a negative index stands for that number.
struct GatherRows : Step {
  int64_t source, index, width, count;
  std::optional<float> fill;
  View out;

  GatherRows(const Fields& fields, const StepScope& scope)
      : source(scope.function.value(fields["source"])), index(scope.function.value(fields["index"])),
        width(fields["width"].number(1)), count(fields.has("count") ? fields["count"].number(1, kMostElements) : 1),
        out(fields["out"], scope, Access::write, {1}, {{times(count, width)}}) {
    if (fields.has("fill")) fill = fields["fill"].real();
  }

  int64_t prepare(const Frame& frame, int64_t rows) const override {
    const Tensor& from = frame.at(source);
    if (elements(frame.indices(index)) != rows * count || from.rank == 0 || elements(from) / width != from.shape[0]) {
      bad_shapes("it repeats rows of ", type_text(from));
    }
    return 0;
  }

  void run(const Tile& tile) const override {
    const Tensor& from = tile.values[source];
    const int64_t size = width, held = from.shape[0], pitch = size * element_size(from.dtype);
    const auto* const data = static_cast<const char*>(from.data);
    const bool is_float = from.dtype == RECEXPORT_FLOAT32;
    with_indices(tile.values[index], [&](auto* indices) {
      indices += tile.first * count;
      float* row = out.at(tile);
      for (int64_t sample = 0; sample < tile.rows; ++sample, row += out.row_stride) {
        for (float *to = row, *end = row + count * size; to < end; to += size) {
          const int64_t chosen = *indices++;
          if (chosen < 0 && fill) {
            for_each_vector(size, [&](int64_t at, int lanes) { store(to + at, splat(*fill), lanes); });
          } else if (chosen < 0 || chosen >= held) {
            bad_input("index ", chosen, " at position ", tile.first + sample, " is outside its ", held, " rows");
          } else if (is_float) {
            const auto* values = reinterpret_cast<const float*>(data + chosen * pitch);
            for_each_vector(size, [&](int64_t at, int lanes) { store(to + at, load(values + at, lanes), lanes); });
          } else if (size == 1 && from.dtype == RECEXPORT_BOOL) {  // a token's mask
            *to = float(data[chosen] != 0);
          } else {
            convert(data + chosen * pitch, from.dtype, to, RECEXPORT_FLOAT32, size);
          }
        }
      }
    });
  }
};

// Gathers each sample's values at indices that the plan fixes.
struct Pick : Step {
  std::vector<int64_t> places;
  View in, out;
  std::vector<int64_t> runs;  // the lengths of the runs of neighbouring places, if they are long enough for vectors

  Pick(const Fields& fields, const StepScope& scope)
      : places(fields["places"].numbers()),
        in(fields["source"], scope, Access::read, {1},
           {{places.empty() ? 1 : 1 + *std::max_element(places.begin(), places.end())}}),
        out(fields["out"], scope, Access::write, {1}, {{std::max<int64_t>(places.size(), 1)}}) {
    for (std::size_t at = 0; at < places.size(); ++at, ++runs.back()) {
      if (!at || places[at] != places[at - 1] + 1) runs.push_back(0);
    }
    if (4 * runs.size() > places.size()) runs.clear();
  }

  void run(const Tile& tile) const override {
    for (int64_t row = 0; row < tile.rows; ++row) {
      const float* from = in.at(tile) + row * in.row_stride;
      float* to = out.at(tile) + row * out.row_stride;
      if (runs.empty()) {
        UNROLL
        for (int64_t place : places) *to++ = from[place];
      }
      const int64_t* place = places.data();
      for (int64_t count : runs) {
        const float* const run = from + *place;
        for_each_vector(count, [=](int64_t at, int lanes) { store(to + at, load(run + at, lanes), lanes); });
        to += count, place += count;
      }
    }
  }
};

}  // namespace
}  // namespace recexport
