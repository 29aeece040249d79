// A linear layer's weights, in the order in which layer.h reads them.
#pragma once

#include <limits>

#include "constants.h"
#include "gemm.h"

namespace recexport {
namespace {

// Panels a few vectors wide. Each is [inputs, outputs] 32-bit words of 1, 2 or 4 inputs. A layer with few outputs
// keeps its plain rows, for dot products.
struct Packed {
  enum Kind { fp32, bf16, int16, int8, dots } kind;
  int64_t inputs, outputs;
  Stored weights, bias;
  Stored input_scales;  // even out the inputs before they become integers. The weights are divided by them.
  Stored scales;        // of each output's integer weights
  Stored sums;          // which undo the offset of unsigned inputs

  // The norms of a row and of a column in int16. Their product bounds each sum, and is below 2^31.
  static constexpr float kRowNorm = 32700, kColumnNorm = 65000;

  // A stack of matrices holds a layer for each `group`.
  Packed(const Fields& fields, Constants& constants, int64_t group = 0)
      : kind(Kind(fields["precision"].choice({"fp32", "bf16", "int16", "int8"}))) {
    const Tensor matrix = constants.to_copy(fields["weight"]).tensor;
    fields.require(matrix.dtype == RECEXPORT_FLOAT32 && (matrix.rank == 2 || matrix.rank == 3) && elements(matrix),
                   "has no matrix of floats");
    outputs = matrix.shape[matrix.rank - 2], inputs = matrix.shape[matrix.rank - 1];
    const float* const own = static_cast<const float*>(matrix.data) + group * outputs * inputs;
    bias = floats(outputs);
    if (fields.has("bias")) {
      const Tensor& given = constants.to_copy(fields["bias"]).tensor;
      fields.require(elements(given) == elements(matrix) / inputs, "has a bias of another size");
      convert(static_cast<const char*>(given.data) + group * outputs * element_size(given.dtype), given.dtype,
              bias.tensor.data, RECEXPORT_FLOAT32, outputs);
    }
    std::vector<int64_t> exponents(inputs);
    if (fields.has("input_exponents")) exponents = fields["input_exponents"].numbers(-64, 64);
    fields.require(int64_t(exponents.size()) == inputs, "has scales for other inputs");
    if (outputs <= kLanes / 4 && inputs >= kLanes) {
      kind = dots, weights = floats(outputs * inputs), std::copy_n(own, outputs * inputs, weights.as<float>());
    } else {
      pack(own, exponents);
    }
  }

  Packed(Kind kind, const float* matrix, int64_t outputs, int64_t inputs, const float* biases)
      : kind(kind), inputs(inputs), outputs(outputs), bias(floats(outputs)) {
    std::copy_n(biases, outputs, bias.as<float>()), pack(matrix, std::vector<int64_t>(inputs));
  }

  bool is_integer() const { return kind == int16 || kind == int8; }
  int inputs_per_word() const { return kind == int8 ? 4 : kind == bf16 || kind == int16 ? 2 : 1; }

 private:
  static Stored floats(int64_t count) { return stored_like(vector_of(RECEXPORT_FLOAT32, round_up(count, kLanes))); }

  void pack(const float* matrix, const std::vector<int64_t>& exponents) {
    const int64_t depth = ceil_div(inputs, inputs_per_word()), columns = round_up(outputs, kLanes);
    weights = floats(depth * columns);
    if (is_integer()) {
      input_scales = floats(inputs), scales = floats(outputs), sums = floats(outputs);
      for (int64_t i = 0; i < inputs; ++i) input_scales.as<float>()[i] = std::ldexp(1.f, int(exponents[i]));
    }
    const Stored words = floats(kLanes * depth);
    for (int64_t first = 0; first < outputs; first += kLanes) {
      const int count = lanes_at(first, outputs);
      for (int row = 0; row < count; ++row) {
        const float* from = matrix + (first + row) * inputs;
        float* to = words.as<float>() + row * depth;
        if (kind == int8) quantize<std::int8_t>(from, to, first + row);
        else if (kind == int16) quantize<std::int16_t>(from, to, first + row);
        else convert(from, RECEXPORT_FLOAT32, to, kind == bf16 ? RECEXPORT_BFLOAT16 : RECEXPORT_FLOAT32, inputs);
      }
      const int64_t panel = first / kPanelWidth * kPanelWidth, width = std::min<int64_t>(kPanelWidth, columns - panel);
      transpose(words.as<float>(), depth, weights.as<float>() + panel * depth + first - panel, width, count, depth);
    }
  }

  template <class T>
  void quantize(const float* from, void* to, int64_t output) const {
    constexpr float kMost = std::numeric_limits<T>::max();
    const auto weight = [&](int64_t i) { return from[i] / input_scales.as<float>()[i]; };
    float most = 1e-30f;
    double squares = 0;
    for (int64_t i = 0; i < inputs; ++i) {
      most = std::isnan(from[i]) ? from[i] : std::max(most, std::abs(weight(i)));
      squares += double(weight(i)) * weight(i);
    }
    float& scale = scales.as<float>()[output] = most / kMost;
    if (kind == int16) scale = std::max(scale, float(std::sqrt(squares) / before_rounding(kColumnNorm)));
    int64_t sum = 0;
    for (int64_t i = 0; i < inputs; ++i) {
      const float steps = std::nearbyint(weight(i) / scale);
      const T whole = std::abs(steps) <= kMost ? T(steps) : 0;
      std::memcpy(static_cast<char*>(to) + i * sizeof(T), &whole, sizeof(T)), sum += whole;
    }
    sums.as<float>()[output] = float(sum);
  }

 protected:
  // The norm that stays within `norm` when each element is rounded to an integer.
  float before_rounding(float norm) const { return norm - std::sqrt(float(inputs)) / 2; }
};

}  // namespace
}  // namespace recexport
