// A linear layer's weights, in the order in which layer.h reads them.
#pragma once

#include "constants.h"
#include "gemm.h"

namespace recexport {
namespace {

// Panels a few vectors wide. Each is [inputs, outputs] 32-bit words of 1, 2 or 4 inputs. A layer with few outputs
// keeps its plain rows, for dot products.
struct Packed {
  enum Kind { fp32, bf16, int8, dots } kind;
  int64_t inputs, outputs;
  Stored weights, bias;
  Stored scales;  // of each output's int8 weights
  Stored sums;    // which undo the offset of unsigned inputs

  Packed(const Fields& fields, Constants& constants)
      : kind(Kind(fields["precision"].choice({"fp32", "bf16", "int8"}))) {
    const Tensor matrix = constants.to_copy(fields["weight"]).tensor;
    fields.require(matrix.dtype == RECEXPORT_FLOAT32 && matrix.rank == 2 && elements(matrix),
                   "has no matrix of floats");
    outputs = matrix.shape[0], inputs = matrix.shape[1];
    bias = one_for_each_output();
    if (fields.has("bias")) {
      const Tensor& given = constants.to_copy(fields["bias"]).tensor;
      fields.require(elements(given) == outputs, "has a bias of another size");
      convert(given.data, given.dtype, bias.tensor.data, RECEXPORT_FLOAT32, outputs);
    }
    if (outputs <= kLanes / 4 && inputs >= kLanes) kind = dots, weights = copy_of(matrix, RECEXPORT_FLOAT32);
    else pack(static_cast<const float*>(matrix.data));
  }

  Packed(Kind kind, const float* matrix, int64_t outputs, int64_t inputs, const float* biases)
      : kind(kind), inputs(inputs), outputs(outputs), bias(one_for_each_output()) {
    std::copy_n(biases, outputs, bias.as<float>()), pack(matrix);
  }

 private:
  Stored one_for_each_output() const { return stored_like(vector_of(RECEXPORT_FLOAT32, round_up(outputs, kLanes))); }

  void pack(const float* matrix) {
    const int64_t depth = ceil_div(inputs, 1 << kind), columns = round_up(outputs, kLanes);
    weights = stored_like(vector_of(RECEXPORT_FLOAT32, depth * columns));
    if (kind == int8) scales = one_for_each_output(), sums = one_for_each_output();
    const Stored words = stored_like(vector_of(RECEXPORT_FLOAT32, kLanes * depth));
    for (int64_t first = 0; first < outputs; first += kLanes) {
      const int count = lanes_at(first, outputs);
      for (int row = 0; row < count; ++row) {
        const float* from = matrix + (first + row) * inputs;
        float* to = words.as<float>() + row * depth;
        if (kind == int8) quantize(from, reinterpret_cast<std::int8_t*>(to), first + row);
        else convert(from, RECEXPORT_FLOAT32, to, kind == bf16 ? RECEXPORT_BFLOAT16 : RECEXPORT_FLOAT32, inputs);
      }
      const int64_t panel = first / kPanelWidth * kPanelWidth, width = std::min<int64_t>(kPanelWidth, columns - panel);
      transpose(words.as<float>(), depth, weights.as<float>() + panel * depth + first - panel, width, count, depth);
    }
  }

  void quantize(const float* from, std::int8_t* to, int64_t output) const {
    float most = 1e-30f;
    for (int64_t i = 0; i < inputs; ++i) most = std::isnan(from[i]) ? from[i] : std::max(most, std::abs(from[i]));
    const float scale = scales.as<float>()[output] = most / 127;
    int64_t sum = 0;
    for (int64_t i = 0; i < inputs; ++i) {
      const float steps = std::nearbyint(from[i] / scale);
      sum += to[i] = std::abs(steps) <= 127 ? std::int8_t(steps) : 0;
    }
    sums.as<float>()[output] = float(sum);
  }
};

}  // namespace
}  // namespace recexport
