// What the steps of a region share. A region computes each sample on its own, so a thread takes a tile of samples
// through all the steps while their values stay in its cache.
#pragma once

#include <array>

#include "frame.h"

namespace recexport {

struct Tile {
  float* const* addresses;  // of the region's buffers that belong to the call
  const Tensor* values;
  const Bags* batches;
  float* scratch;
  int64_t capacity;  // the most rows that a tile of this call has
  int64_t first, rows;
  Team team;  // the threads that a step may use within this tile
};

// Floats that steps read or write. Each row has `size` of them, unless all rows share one set.
struct Buffer {
  enum Space { scratch, input, output, constant } space;
  int64_t size;
  bool is_shared = false;
  int64_t place = 0;  // among a row's scratch
  Stored values;      // of a constant
  // An input or an output: its value, and its type and shape for one row. Dimension `dim` of the value runs over
  // (outer, row, inner), or is -1 in a value without rows.
  int64_t value = 0;
  Tensor like{};
  int64_t dim = 0, inner = 1;

  Buffer(const Fields& fields, Scope& scope);
  int64_t pitch() const { return is_shared ? 0 : size; }
};

// What a step may refer to, as it is read.
struct StepScope {
  Scope& function;
  const std::vector<Buffer>& buffers;
  std::vector<std::size_t> batches;  // those that steps have asked for
  int64_t weight_bytes = 0;          // that a tile reads whatever its size

  std::size_t batch(const Fields& index) { return batches.emplace_back(index.index(function.batches.size())); }
  int64_t key(std::size_t batch, const Fields& index) const {
    return index.index(function.batches[batch]->keys.size());
  }
};

// The sizes of a step's loops. The first counts for one row.
using Loops = std::vector<int64_t>;
constexpr std::size_t kMostLoops = 8;
Loops loops_from(const Fields& shape);

// The size of the innermost loop, over all of a tile's rows if it is also the first.
ALWAYS_INLINE int64_t last_loop(const Tile& tile, const Loops& shape) {
  return shape.size() == 1 ? shape[0] * tile.rows : shape.back();
}

// A dimension that a step walks by itself, inside its loops.
struct Extent {
  int64_t size, stride = 1;
};

enum class Access { read, write };

// Floats with strides, one for each loop. Reading one from a plan proves that the step stays inside the buffer.
struct View {
  enum Space { none, scratch, call, constant } space = none;
  int64_t place = 0, offset = 0, row_stride = 0;
  float* values = nullptr;  // of a constant
  std::vector<int64_t> strides;

  explicit View(std::size_t loops) : strides(loops) {}
  View(const Fields& fields, const StepScope& scope, Access access, const Loops& loops,
       std::initializer_list<Extent> extents = {});

  explicit operator bool() const { return space != none; }
  int64_t inner() const { return strides.back(); }

  ALWAYS_INLINE float* at(const Tile& tile) const {
    if (space == scratch) return tile.scratch + place * tile.capacity + offset;
    return space == call ? tile.addresses[place] + tile.first * row_stride + offset : values;
  }
};

// Calls `visit(pointers)` for each index of the first `rank` loops.
template <std::size_t N, class Visit>
ALWAYS_INLINE void walk(const Tile& tile, const Loops& shape, int rank, const std::array<const View*, N>& views,
                        Visit visit) {
  int64_t index[kMostLoops] = {};
  const auto size = [&](int dim) { return dim == 0 ? shape[0] * tile.rows : shape[dim]; };
  std::array<int64_t, N> step{};
  std::array<float*, N> base;
  for (std::size_t n = 0; n < N; ++n) base[n] = views[n]->at(tile), step[n] = rank ? views[n]->strides[rank - 1] : 0;
  const int64_t run = rank ? size(rank - 1) : 1;
  for (;;) {
    for (int64_t i = 0; i < run; ++i) {
      std::array<float*, N> pointers;
      for (std::size_t n = 0; n < N; ++n) pointers[n] = base[n] + i * step[n];
      visit(pointers);
    }
    int dim = rank - 2;
    for (; dim >= 0 && ++index[dim] == size(dim); index[dim--] = 0) {
      for (std::size_t n = 0; n < N; ++n) base[n] -= (size(dim) - 1) * views[n]->strides[dim];
    }
    if (dim < 0) return;
    for (std::size_t n = 0; n < N; ++n) base[n] += views[n]->strides[dim];
  }
}

struct Step {
  virtual ~Step() = default;
  // Refuses a call whose values the step could not read for this many rows. Returns work that the plan cannot know.
  virtual int64_t prepare(const Frame&, int64_t /*rows*/) const { return 0; }
  virtual void run(const Tile& tile) const = 0;
};

// The steps, and the calls that use vectors, as compiled for one instruction set.
struct Kernels {
  const char* name;
  std::unique_ptr<Step> (*step_from)(const Fields& fields, StepScope& scope);
  std::unique_ptr<Call> (*call_from)(const std::string& name, const Fields& fields, Scope& scope);  // or null
};

// The widest that this CPU runs, and that RECEXPORT_ISA allows.
const Kernels& kernels();

}  // namespace recexport
