// Products of two matrices that both belong to the sample.
#pragma once

#include "gemm.h"
#include "step.h"

namespace recexport {
namespace {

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
  Loops shape;  // of the stack of matrices
  View left, right, out;

  Matmul(const Fields& fields, const StepScope& scope)
      : rows(fields["rows"].number(1, kMostElements)), depth(fields["depth"].number(1, kMostElements)),
        columns(fields["columns"].number(1, kMostElements / depth)), left_stride(fields["left_stride"].number()),
        right_stride(fields["right_stride"].number()), right_column_stride(fields["right_column_stride"].number()),
        out_stride(fields["out_stride"].number()), shape(loops_from(fields["shape"])),
        left(fields["left"], scope, Access::read, shape, {{rows, left_stride}, {depth}}),
        right(fields["right"], scope, Access::read, shape,
              {{depth, right_column_stride == 1 ? right_stride : 1}, {columns, right_column_stride}}),
        out(fields["out"], scope, Access::write, shape, {{rows, out_stride}, {columns}}) {}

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

  DotPairs(const Fields& fields, const StepScope& scope)
      : vectors(fields["vectors"].number(1, 1 << 15)), depth(fields["depth"].number(1, kMostElements / vectors)),
        firsts(fields["firsts"].numbers(0, vectors - 1)), seconds(fields["seconds"].numbers(0, vectors - 1)),
        in(fields["source"], scope, Access::read, {1, vectors}, {{depth}}),
        out(fields["out"], scope, Access::write, {1}, {{std::max<int64_t>(firsts.size(), 1)}}),
        pitch_(round_up(vectors, kLanes)), needed_(ceil_div(vectors, kBlock), {vectors, 0}) {
    fields.require(firsts.size() == seconds.size(), "has a vector without a partner");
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

}  // namespace
}  // namespace recexport
