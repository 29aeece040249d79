// Products of two matrices, neither of which is packed.
#pragma once

#include "gemm.h"
#include "step.h"
#include "strided.h"
#include "tasks.h"

namespace recexport {
namespace {

// out[rows, columns] = left[rows, depth] x right, whose rows must be padded to whole vectors.
inline void multiply_plain(const float* const* left, int64_t rows, Panel right, int64_t columns, float* out,
                           int64_t stride) {
  for (int64_t column = 0; column < columns; column += kPanelWidth) {
    const int64_t width = std::min<int64_t>(kPanelWidth, columns - column);
    const Panel panel{right.words + column, right.stride, right.depth};
    if (width % kLanes == 0) {
      multiply<Fp32>(ByRows{left}, rows, panel, int(width / kLanes), [=](int64_t row, int vector, Floats sum) {
        store(out + row * stride + column + vector * kLanes, sum);
      });
      continue;
    }
    multiply<Fp32>(ByRows{left}, rows, panel, int(ceil_div(width, kLanes)), [=](int64_t row, int vector, Floats sum) {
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

// The right operand with rows of whole vectors. Either its rows or its columns lie without gaps.
inline Panel panel_of(const float* right, int64_t stride, int64_t column_stride, int64_t depth, int64_t columns) {
  const int64_t pitch = round_up(columns, kLanes);
  if (column_stride == 1 && pitch == columns) return {right, stride, depth};
  static thread_local Reusable<float> memory;
  float* padded = memory.with_room_for(depth * pitch);
  if (column_stride != 1) transpose(right, column_stride, padded, pitch, columns, depth);
  for (int64_t k = 0; column_stride == 1 && k < depth; ++k) {
    for_each_vector(
        columns, [&](int64_t at, int lanes) { store(padded + k * pitch + at, load(right + k * stride + at, lanes)); });
  }
  return {padded, pitch, depth};
}

// out[Rows, width] = left[Rows, depth] x panel[depth, 2 vectors], in float64 or in wrapping integers. Each sum is in
// the order of the depth, whatever the number of rows.
template <int Rows, class T>
void multiply_by_panel(const T* left, int64_t stride, const T* panel, int64_t depth, T* out, int64_t out_stride,
                       int64_t width) {
  typedef T Vector __attribute__((vector_size(sizeof(Floats))));
  Vector sums[Rows][2] = {};
  for (int64_t k = 0; k < depth; ++k, panel += kLanes) {
    Vector low, high;
    std::memcpy(&low, panel, sizeof low), std::memcpy(&high, panel + kLanes / 2, sizeof high);
    UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row][0] += left[row * stride + k] * low, sums[row][1] += left[row * stride + k] * high;
    }
  }
  UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Vector own[] = {sums[row][0], sums[row][1]};
    std::memcpy(out + row * out_stride, own, width * sizeof(T));
  }
}

// out[rows, columns] = left[rows, depth] x right, for elements of 8 bytes. The right one may have any strides.
template <class T>
void multiply_wide(const T* left, int64_t stride, int64_t rows, const T* right, int64_t depth_stride,
                   int64_t column_stride, int64_t depth, int64_t columns, T* out) {
  static thread_local Reusable<T> memory;
  T* const panel = memory.with_room_for(depth * kLanes);
  for (int64_t column = 0; column < columns; column += kLanes) {
    const int64_t width = std::min<int64_t>(kLanes, columns - column);
    for (int64_t k = 0; k < depth; ++k) {
      const T* const from = right + k * depth_stride + column * column_stride;
      for (int at = 0; at < kLanes; ++at) panel[k * kLanes + at] = at < width ? from[at * column_stride] : 0;
    }
    for (int64_t row = 0, some; row < rows; row += some) {
      some = rows - row < 6 ? 1 : 6;
      const auto multiply = some == 1 ? multiply_by_panel<1, T> : multiply_by_panel<6, T>;
      multiply(left + row * stride, stride, panel, depth, out + row * columns + column, columns, width);
    }
  }
}

// A batched product of whole tensors, whose sizes may all vary. The left one's rows have no gaps.
struct WholeMatmul : Call {
  Result result;
  Expression depth;
  Operand left, right;

  WholeMatmul(const Fields& fields, Scope& scope)
      : result(fields, scope), depth(fields["depth"], scope), left(fields["left"], scope, result.rank()),
        right(fields["right"], scope, result.rank()) {
    fields.require(result.rank() >= 2 && is_compute_type(result.dtype), "gives no matrices of a compute type");
  }

  void run(Frame& frame) const override {
    const Tensor& out = frame.define(result.value, result.like(frame));
    const int stack = out.rank - 2;
    const int64_t rows = out.shape[stack], columns = out.shape[stack + 1], inner = depth(frame);
    if (!elements(out) || !inner) return void(std::memset(out.data, 0, bytes_of(out)));
    bounded({nullptr, 0, 2, {inner, columns}});
    Tensor of_left = out, of_right = out;
    of_left.shape[stack + 1] = of_right.shape[stack] = inner;
    const Strided a = left.over(of_left, frame), b = right.over(of_right, frame);
    const int64_t size = element_size(out.dtype), stride = a.strides[stack] / size;
    const int64_t depth_stride = b.strides[stack] / size,
                  column_stride = columns == 1 ? 1 : b.strides[stack + 1] / size;
    if (a.dtype != out.dtype || b.dtype != out.dtype ||
        (inner > 1 && (a.strides[stack + 1] != size || (column_stride != 1 && depth_stride != 1)))) {
      damaged("the plan multiplies matrices with gaps");
    }
    constexpr int64_t kRows = 96;
    const int64_t blocks = ceil_div(rows, kRows), count = elements(out) / (rows * columns) * blocks;
    run_tasks(frame.team, threads_for(frame.team, double(elements(out)) * double(inner)), count, [&] {
      return [&](int64_t task) {
        const int64_t matrix = task / blocks, first = task % blocks * kRows, some = std::min(kRows, rows - first);
        const char *x = a.data + first * a.strides[stack], *y = b.data;
        for (int64_t dim = stack - 1, rest = matrix; dim >= 0; rest /= out.shape[dim--]) {
          x += rest % out.shape[dim] * a.strides[dim], y += rest % out.shape[dim] * b.strides[dim];
        }
        with_compute_type(out.dtype, [&](auto zero) {
          using T = Wrapping<decltype(zero)>;
          const auto *of_x = reinterpret_cast<const T*>(x), *of_y = reinterpret_cast<const T*>(y);
          T* const to = static_cast<T*>(out.data) + (matrix * rows + first) * columns;
          if constexpr (std::is_same_v<T, float>) {
            multiply_plain(row_addresses(of_x, stride, some), some,
                           panel_of(of_y, depth_stride, column_stride, inner, columns), columns, to, columns);
          } else {
            multiply_wide(of_x, stride, some, of_y, depth_stride, column_stride, inner, columns, to);
          }
        });
      };
    });
  }
};

// A product of each sample's own matrices, as a step of a region.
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
        out(fields["out"], scope, Access::write, shape, {{rows, out_stride}, {columns}}) {
    one_sample_[0] = 1;
  }

  void run(const Tile& tile) const override {
    if (right.strides[0] == 0) return run_on_shared(tile);
    walk<3>(tile, shape, int(shape.size()), {&left, &right, &out}, [&](auto at) {
      const Panel panel = panel_of(at[1], right_stride, right_column_stride, depth, columns);
      multiply_plain(row_addresses(at[0], left_stride, rows), rows, panel, columns, at[2], out_stride);
    });
  }

 private:
  // All samples have the same right matrices, as candidates have one user's keys, so their rows go together. Each sum
  // takes its terms in order, so that no result depends on the rest of its batch.
  void run_on_shared(const Tile& tile) const {
    static thread_local Reusable<float*> memory;
    const int64_t samples = shape[0] * tile.rows, count = samples * rows;
    float **const from = memory.with_room_for(2 * count), **const to = from + count;
    Tile first = tile;
    first.rows = 1;
    walk<3>(first, one_sample_, int(shape.size()), {&left, &right, &out}, [&](auto at) {
      for (int64_t sample = 0, next = 0; sample < samples; ++sample) {
        for (int64_t row = 0; row < rows; ++row, ++next) {
          from[next] = at[0] + sample * left.strides[0] + row * left_stride;
          to[next] = at[2] + sample * out.strides[0] + row * out_stride;
        }
      }
      const Panel whole = panel_of(at[1], right_stride, right_column_stride, depth, columns);
      for (int64_t column = 0; column < columns; column += kPanelWidth) {
        const int64_t width = std::min<int64_t>(kPanelWidth, columns - column);
        multiply<Fp32>(
            ByRows{from}, count, {whole.words + column, whole.stride, depth}, int(ceil_div(width, kLanes)),
            [=](int64_t row, int v, Floats sum) {
              store(to[row] + column + v * kLanes, sum, lanes_at(v * kLanes, width));
            },
            [](int64_t, int) { return Floats{}; });
      }
    });
  }

  Loops one_sample_ = shape;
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
