// A linear layer, as a step of a region.
#pragma once

#include <functional>

#include "functions.h"
#include "layer.h"
#include "step.h"

namespace recexport {
namespace {

// With a stack of weights, each row of the source is a stack of inputs, one for each layer.
struct Linear : Step {
  std::vector<Layer> layers;
  Loops shape;  // of the dimensions before the stack
  // From one layer of the stack to the next.
  int64_t in_stride = 0, addend_stride = 0, out_stride = 0, needed_stride = 0;
  View in, addend, out;
  View needed;  // a row is left out where this is 0
  View live;    // plans before version 5 leave out the rows from this position on, along dimension 1
  std::function<void(float*, int64_t)> activate;

  Linear(const Fields& fields, StepScope& scope)
      : shape(loops_from(fields["shape"])), in(0), addend(shape.size()), out(0), needed(shape.size()),
        live(shape.size()) {
    const Tensor weight = scope.function.constants.to_copy(fields["weight"]).tensor;
    const int64_t groups = weight.rank == 3 ? std::max<int64_t>(weight.shape[0], 1) : 1;
    for (int64_t group = 0; group < groups; ++group) add_layer(fields, scope, group);
    if (groups > 1) {
      const std::vector<int64_t> strides = fields["group_strides"].numbers();
      fields.require(strides.size() == 4, "lacks the strides of its groups");
      in_stride = strides[0], addend_stride = strides[1], out_stride = strides[2], needed_stride = strides[3];
    }
    const int64_t inputs = layers[0].inputs, outputs = layers[0].outputs;
    const auto view = [&](const char* name, Access access, int64_t stride, int64_t width) {
      return View(fields[name], scope, access, shape, {{groups, stride}, {width}});
    };
    in = view("source", Access::read, in_stride, inputs), out = view("out", Access::write, out_stride, outputs);
    if (fields.has("addend")) addend = view("addend", Access::read, addend_stride, outputs);
    if (fields.has("needed")) needed = view("needed", Access::read, needed_stride, 1);
    if (fields.has("live")) {
      fields.require(shape.size() == 2 && shape[0] == 1 && groups == 1, "has no positions to leave out");
      live = View(fields["live"], scope, Access::read, {1});
    }
    if (fields.has("activation")) {
      with_function(fields["activation"].word(), [&](auto arity, auto function) {
        if constexpr (arity == 1) {
          activate = [=](float* run, int64_t count) {
            for_each_vector(count,
                            [&](int64_t at, int lanes) { store(run + at, function(load(run + at, lanes)), lanes); });
          };
        }
      });
      fields.require(bool(activate), "has an unknown activation");
    }
  }

  void run(const Tile& tile) const override {
    static thread_local Reusable<float*> memory;
    int64_t most = tile.rows;
    for (int64_t size : shape) most *= size;
    float **const from = memory.with_room_for(3 * most), **const plus = from + most, **const to = plus + most;
    for (std::size_t group = 0; group < layers.size(); ++group) {
      int64_t count = 0;
      walk<5>(tile, shape, int(shape.size()) - 1, {&in, &addend, &out, &needed, &live}, [&](auto at) {
        int64_t length = last_loop(tile, shape), kept = length;
        if (live) length = kept = *at[4] > 0 ? std::min(int64_t(std::min(*at[4], 0x1p30f)), length) : 0;
        const float* const flags = needed ? at[3] + group * needed_stride : nullptr;
        const auto list = [&](float** rows, float* first, int64_t step) {
          if (flags) kept = list_needed(rows + count, first, step, length, flags, needed.inner());
          for (int64_t i = 0; !flags && i < length; ++i) rows[count + i] = first + i * step;
        };
        list(from, at[0] + group * in_stride, in.inner()), list(to, at[2] + group * out_stride, out.inner());
        if (addend) list(plus, at[1] + group * addend_stride, addend.inner());
        count += kept;
      });
      multiply_all(layers[group], {from, addend ? plus : nullptr, to, count}, tile.team);
    }
  }

 private:
  // Returns how many it has listed.
  static int64_t list_needed(float** rows, float* first, int64_t step, int64_t length, const float* flags,
                             int64_t flag_step) {
    int64_t count = 0;
    for (int64_t i = 0; i < length; ++i) rows[count] = first + i * step, count += flags[i * flag_step] != 0.f;
    return count;
  }

  void add_layer(const Fields& fields, StepScope& scope, int64_t group) {
    Layer& layer = layers.emplace_back(fields, scope.function.constants, group);
    layer.rectifies = fields["rectifies"].flag();
    if (layer.kind == Packed::fp32 && fields.has("is_rectified") && fields["is_rectified"].flag() &&
        layer.outputs >= kSparseWidth && layer.inputs >= 64) {
      const float* const weights = layer.weights.as<float>();
      layer.skips_zeros =
          std::all_of(weights, weights + elements(layer.weights.tensor), [](float x) { return std::isfinite(x); });
    }
    scope.weight_bytes += bytes_of(layer.weights.tensor);
  }

  void multiply_all(const Layer& layer, const LayerRows& rows, const Team& team) const {
    // Each panel reads all of the rows that go together, which should still be in cache by then.
    const int64_t together = std::max<int64_t>(48, (128 << 10) / (4 * layer.inputs)) / 24 * 24;
    for (int64_t first = 0, some; first < rows.count; first += some) {
      some = rows.count - first < 2 * together ? rows.count - first : together;
      layer.run({rows.in + first, rows.addend ? rows.addend + first : nullptr, rows.out + first, some}, team);
      for (int64_t row = first, next; activate && row < first + some; row = next) {
        for (next = row + 1; next < first + some && rows.out[next] == rows.out[next - 1] + layer.outputs;) ++next;
        activate(rows.out[row], (next - row) * layer.outputs);
      }
    }
  }
};

}  // namespace
}  // namespace recexport
