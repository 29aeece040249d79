// A linear layer whose weights are packed as [panels, inputs, panel width], with its bias and a ReLU fused in.
#pragma once

#include "gemm.h"
#include "tensors.h"

namespace recexport {

struct FusedFp32 : Fp32 {
  static ALWAYS_INLINE Sum add(Sum sum, Floats a, Floats b) { return multiply_add(a, b, sum); }
};

struct PackedLinear {
  static constexpr int64_t kTileRows = 96, kSlab = 512;
  const float *in, *weights, *bias;
  float* out;
  int64_t inputs, outputs, pitch;
  bool rectifies;

  void run(int64_t first_row, int64_t count, int64_t first_column, int64_t end_column) const {
    const float* rows[kTileRows];
    for (int64_t row = 0; row < count; ++row) rows[row] = in + (first_row + row) * inputs;
    const int64_t step = std::min<int64_t>(kPanelWidth, pitch), slab = ceil_div(inputs, ceil_div(inputs, kSlab));
    // Deep rows go in slabs, which stay in the cache while all the panels pass.
    for (int64_t start = 0; start < inputs; start += slab) {
      const bool clips = rectifies && start + slab >= inputs;
      for (int64_t column = first_column; column < end_column; column += step) {
        const int64_t width = std::min(step, end_column - column), stride = outputs;
        const float* words = weights + (column / pitch * inputs + start) * pitch + column % pitch;
        const Panel panel{words, pitch, std::min(slab, inputs - start), slab == inputs ? slab * pitch : 0};
        const float* const offset = start ? nullptr : bias + column;
        float* const corner = out + first_row * outputs + column;
        const auto finish = [=](int64_t row, int vector, Floats sum) {
          const int lanes = lanes_at(vector * kLanes, width);
          float* to = corner + row * stride + vector * kLanes;
          sum += offset ? load(offset + vector * kLanes) : load(to, lanes);
          store(to, clips ? relu(sum) : sum, lanes);
        };
        multiply<FusedFp32>(ByRows{rows, start}, count, panel, int(ceil_div(width, kLanes)), finish);
      }
    }
  }
};

}  // namespace recexport

SHIM aoti_torch_cpu_packed_linear(AtenTensorHandle input, AtenTensorHandle panels, AtenTensorHandle bias,
                                  int64_t outputs, int32_t rectifies, AtenTensorHandle* result) {
  using namespace recexport;
  const int64_t rows = size_of(input, 0), inputs = size_of(input, 1), pitch = size_of(panels, 2);
  const PackedLinear layer{data_of<float>(input), data_of<float>(panels), data_of<float>(bias),
                           new_floats({rows, outputs}, result), inputs, outputs, pitch, bool(rectifies)};
  if (rows == 0) return AOTI_TORCH_SUCCESS;
  // Reading a weight costs about as much as multiplying it by four rows.
  const bool worthwhile = (rows + 4) * inputs * outputs >= 1 << 18;
  const int64_t threads = worthwhile ? omp_get_max_threads() : 1, panel_count = ceil_div(outputs, pitch);
  // Threads take rows where there are enough, and else panels.
  int64_t tiles = ceil_div(rows, PackedLinear::kTileRows);
  if (tiles >= threads || panel_count < threads) tiles = std::min(round_up(tiles, threads), rows);
  const int64_t parts = std::min(ceil_div(threads, tiles), panel_count);
  for_each_task(tiles * parts, worthwhile, [&](int64_t task) {
    const int64_t tile = task / parts, part = task % parts, first = rows * tile / tiles;
    layer.run(first, rows * (tile + 1) / tiles - first, panel_count * part / parts * pitch,
              std::min(panel_count * (part + 1) / parts * pitch, outputs));
  });
  return AOTI_TORCH_SUCCESS;
}
