// The product of some rows with packed weights, with a bias, an addend and a ReLU fused in.
//
// Every code path adds a row's terms in the same order, so that no result depends on the rest of its batch.
#pragma once

#include "narrowing.h"
#include "packing.h"
#include "sparse.h"
#include "threads.h"

namespace recexport {
namespace {

// Lists of addresses, so that rows may lie anywhere. Without addends, that list is null.
struct LayerRows {
  const float *const *in, *const *addend;
  float* const* out;
  int64_t count;
  const float* scales = nullptr;  // of rows that are narrowed to integers
  bool has_negatives = false;     // among those in int8
};

struct Layer : Packed {
  using Packed::Packed;
  bool rectifies = false;
  bool skips_zeros = false;  // the inputs come from a ReLU, and no weight times 0 is NaN

  void run(const LayerRows& rows, const Team& team = {}) const { run_narrowed(narrowed(rows), team); }

  // The rows in the type of the weights. They last until this thread's next call of it.
  LayerRows narrowed(LayerRows rows) const { return narrowed(rows, 127, has_unsigned_inputs() ? 128 : 0); }

  // In int8, a value is at most `steps` steps from `offset`.
  LayerRows narrowed(LayerRows rows, int steps, int offset) const {
    if (inputs_per_word() == 1) return rows;
    static thread_local Reusable<float> memory;
    static thread_local Reusable<const float*> addresses;
    const int64_t pitch = ceil_div(inputs, kLanes * inputs_per_word()) * kLanes;
    float *const words = memory.with_room_for(rows.count * (pitch + 1) + 4), *const row_scales =
                                                                                 words + rows.count * pitch;
    const float** const in = addresses.with_room_for(rows.count);
    const Narrowing narrowing{inputs, input_scales.as<float>(), rows.in, rows.count, words, pitch, row_scales};
    if (kind == bf16) narrowing.to_bf16();
    if (kind == int16) narrowing.to_int16(before_rounding(kRowNorm));
    if (kind == int8) rows.has_negatives = narrowing.to_int8(steps, offset);
    for (int64_t row = 0; row < rows.count; ++row) in[row] = words + row * pitch;
    rows.in = in, rows.scales = row_scales;
    return rows;
  }

  void run_narrowed(const LayerRows& rows, const Team& team = {}) const {
    if (kind == dots) return dot_products(rows);
    if (kind == fp32) return skips_zeros && is_sparse(rows) ? sparse_product(rows, team) : product<Fp32>(rows, team);
#if RECEXPORT_AVX512
    if (kind == bf16 && __builtin_cpu_supports("avx512bf16")) return product<Avx512Bf16>(rows, team);
    if (kind == int16 && has_unsigned_inputs()) return product<Avx512Int16>(rows, team);
    if (kind == int8 && has_unsigned_inputs()) return product<Avx512Vnni>(rows, team);
#endif
    if (kind == bf16) return product<Bf16>(rows, team);
    if (kind == int16) return product<Int16>(rows, team);
    rows.has_negatives ? product<Int8>(rows, team) : product<PositiveInt8<0>>(rows, team);
  }

  static bool has_unsigned_inputs() {
#if RECEXPORT_AVX512
    return __builtin_cpu_supports("avx512vnni");
#else
    return false;
#endif
  }

 private:
  // Four dot products share the adding up of lanes: those of four rows with one output, or else of one row.
  void dot_products(const LayerRows& rows) const {
    const int64_t together = outputs == 1 ? 4 : 1;
    const Floats offsets = outputs == 1 ? splat(*bias.as<float>()) : load(bias.as<float>());
    const Floats floor = splat(rectifies ? 0.f : -INFINITY);
    const float* columns[4];
    for (int n = 0; n < 4; ++n) columns[n] = weights.as<float>() + std::min<int64_t>(n, outputs - 1) * inputs;
    const auto sums_of = [&](const float* one, const float* const* four) __attribute__((always_inline)) {
      Floats sums[4] = {};
      for_each_vector(inputs, [&](int64_t at, int lanes) {
        UNROLL
        for (int n = 0; n < 4; ++n) sums[n] += load(one + at, lanes) * load(four[n] + at, lanes);
      });
      return four_sums(sums) + offsets;
    };
    for (int64_t first = 0; first < rows.count; first += together) {
      if (outputs > 1) {
        const Floats found = sums_of(rows.in[first], columns);
        const Floats whole = rows.addend ? found + load(rows.addend[first], int(outputs)) : found;
        store(rows.out[first], larger(floor, whole), int(outputs));
        continue;
      }
      const float* from[4];
      for (int r = 0; r < 4; ++r) from[r] = rows.in[std::min(first + r, rows.count - 1)];
      const Floats found = sums_of(columns[0], from);
      for (int64_t row = first; row < std::min(first + 4, rows.count); ++row) {
        const float sum = found[row - first] + (rows.addend ? *rows.addend[row] : 0.f);
        *rows.out[row] = rectifies && sum < 0.f ? 0.f : sum;
      }
    }
  }

  // Calls `work(first, end)` for each thread's share of `count` parts of the outputs.
  template <class Work>
  void share_outputs(const Team& team, int64_t count, const Work& work) const {
    // Starting threads costs about as much as streaming this many weights.
    const int shares = inputs * outputs < team.min_work_factor << 16 ? 1 : int(std::min<int64_t>(team.size, count));
    if (shares == 1) work(0, count);
    else team.run(shares, [&](int share) { work(count * share / shares, count * (share + 1) / shares); });
  }

  template <class Math>
  void product(const LayerRows& rows, const Team& team, int64_t first_panel = 0) const {
    share_outputs(team, ceil_div(outputs, kPanelWidth) - first_panel, [&](int64_t first, int64_t end) {
      int64_t column = (first_panel + first) * kPanelWidth;
      const int64_t last = std::min(outputs, (first_panel + end) * kPanelWidth);
      if (rows.count == 1)
        column = product_of_few<Math, 1, 4>(rows, product_of_few<Math, 1, 8>(rows, column, last), last);
      if (rows.count == 2) column = product_of_few<Math, 2, 4>(rows, column, last);
      for (; column < last; column += kPanelWidth) {
        const bool is_whole = column + kPanelWidth <= outputs || outputs % kLanes == 0;
        is_whole ? product_with_panel<Math, true>(rows, column) : product_with_panel<Math, false>(rows, column);
      }
    });
  }

  // Multiplies several panels at once, which keeps the CPU busy for very few rows. Returns the first column not done.
  template <class Math, int Rows, int Vectors>
  int64_t product_of_few(const LayerRows& rows, int64_t column, int64_t last) const {
    const int64_t depth = ceil_div(inputs, Math::kPacked), slab = slab_of(depth);
    for (; column + Vectors * kLanes <= last; column += Vectors * kLanes) {
      for (int64_t start = 0; start < depth; start += slab) {
        const Floats floor = splat(rectifies && start + slab >= depth ? 0.f : -INFINITY);
        const Panel panels{weights.as<float>() + column * depth + start * kPanelWidth, kPanelWidth,
                           std::min(slab, depth - start), 0, depth * kPanelWidth};
        const bool is_apart = sums_apart(start);
        const auto out = [&](int64_t row, int v) { return rows.out[row] + column + v * kLanes; };
        const auto so_far = [&](int64_t row, int v) {
          return start ? load(out(row, v)) : first_term(rows, row, column + v * kLanes);
        };
        const auto keep = [&](int64_t row, int v, Floats sum) { store(out(row, v), larger(floor, sum)); };
        if constexpr (kIsInteger<Math>) {
          multiply_block<Math, Rows, Vectors>(ByRows{rows.in, start}, 0, panels, [&](int64_t row, int v, Ints sum) {
            const int64_t at = column + v * kLanes;
            const Floats factor = rows.scales[row] * load(scales.as<float>() + at);
            keep(row, v, multiply_add(to_floats(sum) - excess_of<Math>(start, at), factor, so_far(row, v)));
          });
        } else {
          multiply_block<Math, Rows, Vectors>(
              ByRows{rows.in, start}, 0, panels,
              [&](int64_t row, int v, Floats sum) { keep(row, v, is_apart ? sum + so_far(row, v) : sum); },
              [&](int64_t row, int v) { return is_apart ? Floats{} : so_far(row, v); });
        }
      }
    }
    return column;
  }

  // What the offset of unsigned inputs adds to some columns' sums. The first slab takes all of it away.
  template <class Math>
  ALWAYS_INLINE Floats excess_of(int64_t start, int64_t column) const {
    return Math::kOffset && !start ? float(Math::kOffset) * load(sums.as<float>() + column) : Floats{};
  }

  // A deep panel goes in slabs that stay in cache while all the rows pass.
  static int64_t slab_of(int64_t depth) { return depth <= 512 ? depth : ceil_div(depth, ceil_div(depth, 512)); }

  // A later slab that is summed from zero rounds less. But the kernel that skips zeros has one running sum.
  bool sums_apart(int64_t start) const { return start && !skips_zeros; }

  ALWAYS_INLINE Floats first_term(const LayerRows& rows, int64_t row, int64_t column) const {
    const Floats own = load(bias.as<float>() + column);
    return rows.addend ? own + load(rows.addend[row] + column) : own;
  }

  // Whether enough of the inputs are zero for skipping them to pay, judged by a few of the rows.
  bool is_sparse(const LayerRows& rows) const {
    int64_t kept = 0, seen = 0;
    for (int64_t row = 0; row < rows.count; row += 1 + rows.count / 4, seen += inputs) {
      for_each_vector(inputs, [&](int64_t at, int lanes) {
        kept += __builtin_popcount(bits_of(load(rows.in[row] + at, lanes) != 0.f));
      });
    }
    return kept * 100 < seen * (outputs >= 4 * kSparseWidth ? 66 : 56);
  }

  void sparse_product(const LayerRows& rows, const Team& team) const {
    const int64_t strips = outputs / kSparseWidth;
    share_outputs(team, strips, [&](int64_t first, int64_t end) {
      for (int64_t start = 0; start < inputs; start += kSparseDepth) {
        const Nonzeros nonzeros(rows.in, rows.count, start, std::min(kSparseDepth, inputs - start));
        const Floats floor = splat(rectifies && start + kSparseDepth >= inputs ? 0.f : -INFINITY);
        for (int64_t column = first * kSparseWidth; column < end * kSparseWidth; column += kSparseWidth) {
          const float* const panels = weights.as<float>() + column * inputs + start * kPanelWidth;
          const bool is_last = column + kSparseWidth == end * kSparseWidth;
          const float* const next = is_last
                                        ? panels - (column - first * kSparseWidth) * inputs + kSparseDepth * kPanelWidth
                                        : panels + kSparseWidth * inputs;
          multiply_nonzeros(
              nonzeros, panels, inputs * kPanelWidth, next,
              [&](int64_t row, int64_t at) {
                return start ? load(rows.out[row] + column + at) : first_term(rows, row, column + at);
              },
              [&](int64_t row) { return rows.out[row] + column; }, floor);
        }
      }
    });
    if (strips * kSparseWidth < outputs) product<Fp32>(rows, {}, strips * kSparseWidth / kPanelWidth);
  }

  // A panel `IsWhole` if it ends with a whole vector.
  template <class Math, bool IsWhole>
  void product_with_panel(const LayerRows& rows, int64_t column) const {
    const int64_t depth = ceil_div(inputs, Math::kPacked), width = std::min<int64_t>(kPanelWidth, outputs - column);
    const int vectors = int(ceil_div(width, kLanes));
    const int64_t slab = slab_of(depth);
    for (int64_t start = 0; start < depth; start += slab) {
      const bool is_first = start == 0;
      const Panel panel{weights.as<float>() + column * depth + start * vectors * kLanes, vectors * kLanes,
                        std::min(slab, depth - start), slab * kPanelWidth};
      float* const* const to = rows.out;
      const float* const* const plus = is_first ? rows.addend : rows.out;
      const float *const row_scales = rows.scales, floor = rectifies && start + slab >= depth ? 0.f : -INFINITY;
      Floats offsets[kPanelVectors] = {}, factors[kPanelVectors] = {}, excess[kPanelVectors] = {};
      for (int v = 0; v < vectors; ++v) {
        if (is_first) offsets[v] = load(bias.as<float>() + column + v * kLanes);
        if (kIsInteger<Math>) factors[v] = load(scales.as<float>() + column + v * kLanes);
        excess[v] = excess_of<Math>(start, column + v * kLanes);
      }
      const auto lanes_of = [=](int v) { return IsWhole ? kLanes : lanes_at(v * kLanes, width); };
      const auto so_far = [=](int64_t row, int v) {
        return plus ? offsets[v] + load(plus[row] + column + v * kLanes, lanes_of(v)) : offsets[v];
      };
      const auto keep = [=](int64_t row, int v, Floats sum) {
        store(to[row] + column + v * kLanes, larger(splat(floor), sum), lanes_of(v));
      };
      if constexpr (!kIsInteger<Math>) {
        const bool is_apart = sums_apart(start);
        multiply<Math>(
            ByRows{rows.in, start}, rows.count, panel, vectors,
            [=](int64_t row, int v, Floats sum) { keep(row, v, is_apart ? sum + so_far(row, v) : sum); },
            [=](int64_t row, int v) { return is_apart ? Floats{} : so_far(row, v); });
      } else {
        multiply<Math>(ByRows{rows.in, start}, rows.count, panel, vectors, [=](int64_t row, int v, Ints sum) {
          const Floats whole = Math::kOffset ? to_floats(sum) - excess[v] : to_floats(sum);
          keep(row, v, multiply_add(whole, row_scales[row] * factors[v], so_far(row, v)));
        });
      }
    }
  }
};

}  // namespace
}  // namespace recexport
