// A linear layer, as a step of a region.
#pragma once

#include "layer.h"
#include "step.h"

namespace recexport {
namespace {

struct Linear : Step {
  Layer layer;
  Loops shape;  // of the dimensions before the last
  View in, addend, out;
  View live;  // how many of each sample's positions along dimension 1 are needed

  Linear(const Fields& fields, StepScope& scope)
      : layer(fields, scope.function.constants), shape(loops_from(fields["shape"])),
        in(fields["source"], scope, Access::read, shape, {{layer.inputs}}), addend(shape.size()),
        out(fields["out"], scope, Access::write, shape, {{layer.outputs}}), live(1) {
    layer.rectifies = fields["rectifies"].flag();
    if (fields.has("is_rectified") && fields["is_rectified"].flag() && layer.outputs >= kSparseWidth &&
        layer.inputs >= 64) {
      const float* const weights = layer.weights.as<float>();
      layer.skips_zeros =
          std::all_of(weights, weights + elements(layer.weights.tensor), [](float x) { return std::isfinite(x); });
    }
    if (fields.has("addend")) addend = View(fields["addend"], scope, Access::read, shape, {{layer.outputs}});
    if (fields.has("live")) {
      fields.require(shape.size() == 2 && shape[0] == 1, "has no positions to leave out");
      live = View(fields["live"], scope, Access::read, {1});
    }
    scope.weight_bytes += bytes_of(layer.weights.tensor);
  }

  void run(const Tile& tile) const override {
    static thread_local Reusable<float*> memory;
    int64_t most = tile.rows, count = 0;
    for (int64_t size : shape) most *= size;
    float** const lists = memory.with_room_for(3 * most);
    const auto append = [&](float* from, float* plus, float* to) {
      lists[count] = from, lists[most + count] = plus, lists[2 * most + count++] = to;
    };
    if (!live) {
      walk<3>(tile, shape, int(shape.size()), {&in, &addend, &out}, [&](auto at) { append(at[0], at[1], at[2]); });
    } else {
      walk<4>(tile, shape, 1, {&in, &addend, &out, &live}, [&](auto at) {
        const int64_t end = *at[3] > 0 ? std::min(int64_t(std::min(*at[3], 0x1p30f)), shape[1]) : 0;
        for (int64_t i = 0; i < end; ++i) {
          append(at[0] + i * in.strides[1], at[1] + i * addend.strides[1], at[2] + i * out.strides[1]);
        }
      });
    }
    // Each panel reads all of the rows that go together, which should still be in cache by then.
    const int64_t together = std::max<int64_t>(48, (128 << 10) / (4 * layer.inputs)) / 24 * 24;
    for (int64_t first = 0, some; first < count; first += some) {
      some = count - first < 2 * together ? count - first : together;
      layer.run({lists + first, addend ? lists + most + first : nullptr, lists + 2 * most + first, some}, tile.team);
    }
  }
};

}  // namespace
}  // namespace recexport
