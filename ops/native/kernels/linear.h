// A linear layer with packed weights, and with its bias, an addend and a ReLU fused in.
#pragma once

#include "packing.h"
#include "step.h"

namespace recexport {
namespace {

struct Linear : Step {
  Packed packed;
  int64_t inputs, outputs;
  const float *weights, *bias, *weight_scales, *weight_sums;
  bool rectifies;
  Loops shape;  // of the dimensions before the last
  View in, addend, out;
  View live;  // how many of each sample's positions along dimension 1 are needed

  Linear(const Fields& fields, StepScope& scope)
      : packed(fields, scope.function.constants), inputs(packed.inputs), outputs(packed.outputs),
        weights(packed.weights.as<float>()), bias(packed.bias.as<float>()), weight_scales(packed.scales.as<float>()),
        weight_sums(packed.sums.as<float>()), rectifies(fields["rectifies"].flag()), shape(loops_from(fields["shape"])),
        in(fields["source"], scope, Access::read, shape, {{inputs}}), addend(shape.size()),
        out(fields["out"], scope, Access::write, shape, {{outputs}}), live(1) {
    if (fields.has("addend")) addend = View(fields["addend"], scope, Access::read, shape, {{outputs}});
    if (fields.has("live")) {
      fields.require(shape.size() == 2 && shape[0] == 1, "has no positions to leave out");
      live = View(fields["live"], scope, Access::read, {1});
    }
    scope.weight_bytes += bytes_of(packed.weights.tensor);
  }

  void run(const Tile& tile) const override {
    Operands rows = operands(tile);
    if (packed.kind == Packed::dots) return dots(rows);
    if (packed.kind == Packed::fp32) return product<Fp32>(rows, tile.team);
    const bool is_bf16 = packed.kind == Packed::bf16;
    rows = is_bf16 ? narrowed<Bf16>(rows) : narrowed<Int8>(rows);
#if RECEXPORT_AVX512
    if (is_bf16 && __builtin_cpu_supports("avx512bf16")) return product<Avx512Bf16>(rows, tile.team);
    if (!is_bf16 && __builtin_cpu_supports("avx512vnni")) return product<Avx512Vnni>(rows, tile.team);
#endif
    is_bf16 ? product<Bf16>(rows, tile.team) : product<Int8>(rows, tile.team);
  }

 private:
  struct Operands {
    float **in, **addend, **out;
    int64_t count;
    float* scales;  // of int8
  };

  // The rows to compute, as lists of addresses, which leaves padding out at no cost.
  Operands operands(const Tile& tile) const {
    static thread_local Reusable<float*> memory;
    int64_t most = tile.rows;
    for (int64_t size : shape) most *= size;
    float** lists = memory.with_room_for(3 * most);
    Operands rows{lists, lists + most, lists + 2 * most, 0, nullptr};
    const auto append = [&](float* from, float* plus, float* to) {
      rows.in[rows.count] = from, rows.addend[rows.count] = plus, rows.out[rows.count++] = to;
    };
    if (!live) {
      walk<3>(tile, shape, int(shape.size()), {&in, &addend, &out}, [&](auto at) { append(at[0], at[1], at[2]); });
      return rows;
    }
    walk<4>(tile, shape, 1, {&in, &addend, &out, &live}, [&](auto at) {
      const int64_t end = *at[3] > 0 ? std::min(int64_t(std::min(*at[3], 0x1p30f)), shape[1]) : 0;
      for (int64_t i = 0; i < end; ++i) {
        append(at[0] + i * in.strides[1], at[1] + i * addend.strides[1], at[2] + i * out.strides[1]);
      }
    });
    return rows;
  }

  void dots(const Operands& rows) const {
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t n = 0; n < outputs; ++n) {
        const float sum =
            dot(rows.in[row], weights + n * inputs, inputs) + bias[n] + (addend ? rows.addend[row][n] : 0.f);
        rows.out[row][n] = rectifies && sum < 0.f ? 0.f : sum;
      }
    }
  }

  template <class Math>
  Operands narrowed(Operands rows) const {
    static thread_local Reusable<float> memory;
    const int64_t pitch = round_up(inputs, kLanes * Math::kPacked) / Math::kPacked;
    float* words = memory.with_room_for(rows.count * (pitch + 1));
    rows.scales = words + rows.count * pitch;
    for (int64_t row = 0; row < rows.count; ++row) {
      auto* to = reinterpret_cast<char*>(words + row * pitch);
      if constexpr (Math::kPacked == 2) to_bf16(rows.in[row], to);
      else rows.scales[row] = to_int8(rows.in[row], to);
      rows.in[row] = words + row * pitch;
    }
    return rows;
  }

  void to_bf16(const float* from, char* to) const {
    typedef std::uint16_t Halves __attribute__((vector_size(kLanes * 2)));
    for (int64_t at = 0; at < inputs; at += kLanes) {
      const Floats values = load(from + at, lanes_at(at, inputs));
      const Words bits = Words(values), rounded = bits + 0x7fff + (bits >> 16 & 1);
      const Words kept = Words(select(values != values, splat(NAN), Floats(rounded)));
      const Halves narrow = __builtin_convertvector(kept >> 16, Halves);
      std::memcpy(to + 2 * at, &narrow, sizeof narrow);
    }
  }

  // Symmetric about 128, with a scale for the row, which it returns.
  float to_int8(const float* from, char* to) const {
    typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));
    Floats most{};
    for (int64_t at = 0; at < inputs; at += kLanes)
      most = maximum(most, magnitude(load(from + at, lanes_at(at, inputs))));
    const float scale = fold(most, [](Floats a, Floats b) { return maximum(a, b); }) / 127.f;
    const float inverse = scale > 1e-30f ? 1.f / scale : 0.f;
    for (int64_t at = 0; at < inputs; at += kLanes) {
      const Floats steps = nearest(load(from + at, lanes_at(at, inputs)) * inverse);
      const Ints whole = __builtin_convertvector(select(steps == steps, steps, Floats{}), Ints);
      const Bytes narrow = __builtin_convertvector(whole + 128, Bytes);
      std::memcpy(to + at, &narrow, sizeof narrow);
    }
    return scale;
  }

  template <class Math>
  void product(const Operands& rows, const Team& team) const {
    const int64_t panels = ceil_div(outputs, kPanelWidth);
    // Starting threads costs about as much as streaming this many weights.
    const int shares = inputs * outputs < 1 << 16 ? 1 : int(std::min<int64_t>(team.size, panels));
    const auto multiply_share = [&](int share) {
      for (int64_t panel = panels * share / shares; panel < panels * (share + 1) / shares; ++panel) {
        product_with_panel<Math>(rows, panel * kPanelWidth);
      }
    };
    if (shares == 1) multiply_share(0);
    else team.run(shares, multiply_share);
  }

  template <class Math>
  void product_with_panel(const Operands& rows, int64_t column) const {
    const int64_t depth = ceil_div(inputs, Math::kPacked), width = std::min<int64_t>(kPanelWidth, outputs - column);
    const int vectors = int(ceil_div(width, kLanes));
    // A deep panel goes in slabs that stay in cache while all the rows pass.
    const int64_t slab = ceil_div(depth, ceil_div(depth, 512));
    for (int64_t start = 0; start < depth; start += slab) {
      const bool is_first = start == 0, clips = rectifies && start + slab >= depth;
      const Panel panel{weights + column * depth + start * vectors * kLanes, vectors * kLanes,
                        std::min(slab, depth - start), slab * kPanelWidth};
      float* const* const to = rows.out;
      float* const* const plus = !is_first ? rows.out : addend ? rows.addend : nullptr;
      const float* const offset = is_first ? bias : nullptr;
      const float *const scales = rows.scales, *const column_scales = weight_scales, *const sums = weight_sums;
      multiply<Math>(rows.in, rows.count, start, panel, vectors, [=](int64_t row, int vector, typename Math::Sum sum) {
        const int64_t at = column + vector * kLanes;
        const int lanes = lanes_at(vector * kLanes, width);
        Floats result;
        if constexpr (std::is_base_of_v<Int8, Math>) {
          result = (to_floats(sum) - (is_first ? 128.f * load(sums + at) : Floats{})) *
                   (scales[row] * load(column_scales + at));
        } else {
          result = sum;
        }
        if (offset) result += load(offset + at);
        if (plus) result += load(plus[row] + at, lanes);
        store(to[row] + at, clips ? relu(result) : result, lanes);
      });
    }
  }
};

}  // namespace
}  // namespace recexport
