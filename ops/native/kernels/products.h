// Products of two matrices that both belong to the sample.
#pragma once

#include "gemm.h"
#include "plan.h"

namespace recexport {

// out[rows, columns] = left[rows, depth] x right, whose rows must be padded to whole vectors.
inline void multiply_plain(const float* const* left, int64_t rows, Panel right, int64_t columns, float* out,
                           int64_t stride) {
  for (int64_t column = 0; column < columns; column += kPanelWidth) {
    const int64_t width = std::min<int64_t>(kPanelWidth, columns - column);
    const Panel panel{right.words + column, right.stride, right.depth};
    multiply<Fp32>(left, rows, 0, panel, int(ceil_div(width, kLanes)), [=](int64_t row, int vector, Floats sum) {
      store(out + row * stride + column + vector * kLanes, sum, lanes_at(vector * kLanes, width));
    });
  }
}

inline const float* const* row_addresses(const float* first, int64_t stride, int64_t count) {
  static thread_local Reusable<const float*> memory;
  const float** rows = memory.with_room_for(count);
  for (int64_t row = 0; row < count; ++row) rows[row] = first + row * stride;
  return rows;
}

struct Matmul : Step {
  int64_t rows, depth, columns;
  int64_t left_stride, right_stride, right_column_stride, out_stride;
  std::vector<int64_t> shape;  // of the stack of matrices
  View left, right, out;

  explicit Matmul(Text& text)
      : rows(text.number()), depth(text.number()), columns(text.number()), left_stride(text.number()),
        right_stride(text.number()), right_column_stride(text.number()), out_stride(text.number()),
        shape(text.numbers()), left(text), right(text), out(text) {}

  void run(const Tile& tile) const override {
    static thread_local Reusable<float> memory;
    const int64_t pitch = round_up(columns, kLanes);
    float* padded = memory.with_room_for(depth * pitch);
    walk<3>(tile, shape, int(shape.size()), {&left, &right, &out}, [&](auto at) {
      Panel panel{padded, pitch, depth};
      if (right_column_stride != 1) {
        transpose(at[1], right_column_stride, padded, pitch, columns, depth);
      } else if (pitch != columns) {
        for (int64_t k = 0; k < depth; ++k) std::copy_n(at[1] + k * right_stride, columns, padded + k * pitch);
      } else {
        panel = {at[1], right_stride, depth};
      }
      multiply_plain(row_addresses(at[0], left_stride, rows), rows, panel, columns, at[2], out_stride);
    });
  }
};

// Chosen dot products between a sample's vectors. Only the blocks of the Gram matrix that hold one are computed.
struct DotPairs : Step {
  int64_t vectors, depth;
  std::vector<int64_t> firsts, seconds;
  View in, out;

  explicit DotPairs(Text& text)
      : vectors(text.number()), depth(text.number()), firsts(text.numbers()), seconds(text.numbers()), in(text),
        out(text), pitch_(round_up(vectors, kLanes)), needed_(ceil_div(vectors, kBlock), {vectors, 0}) {
    for (std::size_t pair = 0; pair < firsts.size(); ++pair) {
      auto& [low, high] = needed_[firsts[pair] / kBlock];
      low = std::min(low, seconds[pair] / kLanes * kLanes), high = std::max(high, seconds[pair] + 1);
      const int64_t place = firsts[pair] * pitch_ + seconds[pair];
      if (!runs_.empty() && runs_.back().first + runs_.back().second == place && runs_.back().second < kLanes)
        ++runs_.back().second;
      else runs_.emplace_back(place, 1);
    }
  }

  void run(const Tile& tile) const override {
    static thread_local Reusable<float> memory;
    float *transposed = memory.with_room_for((depth + vectors + 1) * pitch_), *gram = transposed + depth * pitch_;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const float* from = in.at(tile) + row * in.row_stride;
      transpose(from, in.strides[1], transposed, pitch_, vectors, depth);
      const auto* left = row_addresses(from, in.strides[1], vectors);
      for (int64_t first = 0; first < vectors; first += kBlock) {
        const auto [low, high] = needed_[first / kBlock];
        if (low >= high) continue;
        multiply_plain(left + first, std::min(kBlock, vectors - first), {transposed + low, pitch_, depth},
                       round_up(high - low, kLanes), gram + first * pitch_ + low, pitch_);
      }
      float* to = out.at(tile) + row * out.row_stride;
      for (const auto& [place, count] : runs_) store(to, load(gram + place), int(count)), to += count;
    }
  }

 private:
  static constexpr int64_t kBlock = 8;
  int64_t pitch_;
  std::vector<std::pair<int64_t, int64_t>> needed_;  // the columns for each block of rows
  std::vector<std::pair<int64_t, int64_t>> runs_;    // the pairs, as places in the Gram matrix and counts
};

}  // namespace recexport
