// The weighted sum of each bag's rows. A row is floats, or bytes that are followed by their fp32 scale and bias.
#pragma once

#include <atomic>

#include "tensors.h"

namespace recexport {

// Bags are given as [keys, samples], and written as [samples, keys, dim].
template <bool Quantized>
struct SumBags {
  static constexpr int64_t kAhead = 24;  // how many rows are on their way from memory
  const std::uint8_t* table;
  const int64_t *ids, *starts, *lengths;
  const float* weights;
  float* out;
  int64_t rows, dim, pitch, count, keys, samples;

  // An id that is not checked yet may point anywhere, which a prefetch does not mind.
  ALWAYS_INLINE void prefetch(int64_t at) const {
    const auto row = reinterpret_cast<std::uintptr_t>(table) + std::uintptr_t(ids[at]) * pitch;
    for (int64_t byte = 0; byte < pitch; byte += 64) __builtin_prefetch(reinterpret_cast<const void*>(row + byte));
    if (pitch & (pitch - 1)) __builtin_prefetch(reinterpret_cast<const void*>(row + pitch - 1));
  }

  template <int Vectors>
  ALWAYS_INLINE bool sum_columns(int64_t start, int64_t end, int64_t column, int last_lanes, float* to) const {
    Floats sums[Vectors] = {};
    float bias = 0;
    for (int64_t at = start; at < end; ++at) {
      if (column == 0 && at + kAhead < count) prefetch(at + kAhead);
      if (std::uint64_t(ids[at]) >= std::uint64_t(rows)) return false;
      const std::uint8_t* row = table + ids[at] * pitch;
      float factor = weights ? weights[at] : 1.f;
      if constexpr (Quantized) bias += factor * read<float>(row + dim + 4), factor *= read<float>(row + dim);
      UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int64_t from = column + v * kLanes;
        const int lanes = v == Vectors - 1 ? last_lanes : kLanes;
        const Floats values = Quantized ? to_floats(widen<std::uint8_t>(row + from, lanes)) : load(row + 4 * from, lanes);
        sums[v] = multiply_add(splat(factor), values, sums[v]);
      }
    }
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(to + column + v * kLanes, sums[v] + bias, v == Vectors - 1 ? last_lanes : kLanes);
    }
    return true;
  }

  // Returns whether the bags and their ids were in range.
  bool run(int64_t key, int64_t first, int64_t end) const {
    bool valid = true;
    for (int64_t sample = first; sample < end; ++sample) {
      const int64_t start = starts[key * samples + sample], length = lengths[key * samples + sample];
      if (start < 0 || length < 0 || length > count - start) return false;
      float* to = out + (sample * keys + key) * dim;
      int64_t at = 0;
      for (; dim - at >= 4 * kLanes; at += 4 * kLanes) valid &= sum_columns<4>(start, start + length, at, kLanes, to);
      if (dim - at >= 2 * kLanes) valid &= sum_columns<2>(start, start + length, at, kLanes, to), at += 2 * kLanes;
      if (dim - at >= kLanes) valid &= sum_columns<1>(start, start + length, at, kLanes, to), at += kLanes;
      if (dim > at) valid &= sum_columns<1>(start, start + length, at, int(dim - at), to);
    }
    return valid;
  }

  void prefetch_from(int64_t bag) const {
    if (starts[bag] < 0 || starts[bag] >= count) return;
    for (int64_t at = starts[bag]; at < std::min(starts[bag] + kAhead, count); ++at) prefetch(at);
  }
};

template <bool Quantized>
void sum_bags(AtenTensorHandle table, AtenTensorHandle ids, AtenTensorHandle starts, AtenTensorHandle lengths,
              AtenTensorHandle* weights, AtenTensorHandle* result) {
  const int64_t width = size_of(table, 1), dim = Quantized ? width - 8 : width;
  const int64_t count = size_of(ids, 0), keys = size_of(starts, 0), samples = size_of(starts, 1);
  if (weights && size_of(*weights, 0) != count) throw std::runtime_error("bad batch: each id needs one weight");
  const SumBags<Quantized> sum{data_of<std::uint8_t>(table), data_of<int64_t>(ids), data_of<int64_t>(starts),
                               data_of<int64_t>(lengths), weights ? data_of<float>(*weights) : nullptr,
                               new_floats({samples, keys, dim}, result), size_of(table, 0), dim,
                               Quantized ? width : 4 * width, count, keys, samples};
  // A task has some samples, so that it writes a block of its own, and goes key by key, which keeps to one table.
  const int64_t tasks = std::min<int64_t>(keys * samples + count >= 2048 ? omp_get_max_threads() : 1, samples);
  std::atomic<bool> valid{true};
  for_each_task(tasks, true, [&](int64_t task) {
    const int64_t first = samples * task / tasks, end = samples * (task + 1) / tasks;
    for (int64_t key = 0; key < keys; ++key) {
      if (end - first >= 8 && key + 1 < keys) sum.prefetch_from((key + 1) * samples + first);
      if (!sum.run(key, first, end)) valid = false;
    }
  });
  if (!valid) throw std::runtime_error("bad batch: an id or an offset of an embedding bag is out of range");
}

}  // namespace recexport

SHIM aoti_torch_cpu_sum_bags(AtenTensorHandle table, AtenTensorHandle ids, AtenTensorHandle starts,
                             AtenTensorHandle lengths, AtenTensorHandle* weights, int32_t quantized,
                             AtenTensorHandle* result) {
  (quantized ? recexport::sum_bags<true> : recexport::sum_bags<false>)(table, ids, starts, lengths, weights, result);
  return AOTI_TORCH_SUCCESS;
}
