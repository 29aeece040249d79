// What the steps of a plan share. A plan computes each sample on its own, so a thread takes a tile of
// samples through all the steps while their values stay in its cache. plugin/backends/native writes plans.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "vector.h"

namespace recexport {

// A plan is words and numbers, apart by spaces. Each part reads its own in the order of its members.
class Text {
 public:
  explicit Text(const char* text) : stream_(text) {
    stream_.imbue(std::locale::classic());
    stream_.exceptions(std::ios::failbit);
  }
  std::string word() { return next<std::string>(); }
  int64_t number() { return next<int64_t>(); }
  float real() {
    const auto bits = std::uint32_t(number());
    return read<float>(&bits);
  }
  template <class T>
  const T* address() {
    return reinterpret_cast<const T*>(number());
  }

  std::vector<int64_t> numbers() {
    std::vector<int64_t> found(number());
    for (auto& each : found) each = number();
    return found;
  }
  template <class Part>
  std::vector<Part> parts() {
    std::vector<Part> found;
    for (int64_t count = number(); count > 0; --count) found.emplace_back(*this);
    return found;
  }

 private:
  template <class T>
  T next() {
    T value;
    stream_ >> value;
    return value;
  }
  std::istringstream stream_;
};

// Memory that a thread keeps between calls. It is aligned to a cache line, and starts as zeros.
template <class T>
class Reusable {
 public:
  T* with_room_for(int64_t count) {
    const std::size_t bytes = round_up(std::max<int64_t>(count, 1) * sizeof(T), 64);
    // One huge request should not be paid for in memory for ever.
    if (bytes > bytes_ || (bytes_ > kKept && bytes < bytes_ / 16)) {
      bytes_ = 0;
      memory_.reset(static_cast<T*>(std::aligned_alloc(64, bytes)));
      if (!memory_) throw std::bad_alloc();
      std::memset(static_cast<void*>(memory_.get()), 0, bytes_ = bytes);
    }
    return memory_.get();
  }

 private:
  static constexpr std::size_t kKept = 64 << 20;
  std::unique_ptr<T, decltype(&std::free)> memory_{nullptr, &std::free};
  std::size_t bytes_ = 0;
};

struct Bags;

struct Tile {
  const int64_t* arguments;  // the call's addresses and sizes
  const Bags* batches;
  float* scratch;
  int64_t capacity;  // the most rows that a tile of this call has
  int64_t first, rows;
  int team;  // the threads that a step may use within this tile
};

// Thrown for a batch that the kernels do not take. The caller runs it in torch, which says what is wrong.
struct Refused {};

// Floats with strides. Dimension 0 runs over the tile's rows.
struct View {
  char space;  // 's'cratch, 'a'rgument, 'c'onstant, or 'n'one
  int64_t place, offset, row_stride;
  std::vector<int64_t> strides;

  explicit View(Text& text)
      : space(text.word()[0]), place(text.number()), offset(text.number()), row_stride(text.number()),
        strides(text.numbers()) {}

  explicit operator bool() const { return space != 'n'; }
  int64_t inner() const { return strides.back(); }

  float* at(const Tile& tile) const {
    if (space == 's') return tile.scratch + place * tile.capacity + offset;
    if (space == 'n') return nullptr;
    return reinterpret_cast<float*>(space == 'a' ? tile.arguments[place] : place) + tile.first * row_stride + offset;
  }
};

// Calls `visit(pointers)` for each index of the first `rank` dimensions. shape[0] counts for one row.
template <std::size_t N, class Visit>
ALWAYS_INLINE void walk(const Tile& tile, const std::vector<int64_t>& shape, int rank,
                        const std::array<const View*, N>& views, Visit visit) {
  constexpr int kMostDimensions = 8;
  int64_t index[kMostDimensions] = {};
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
  virtual void run(const Tile& tile) const = 0;
};

// An int32 or int64 tensor among the arguments.
struct Integers {
  int64_t argument, bytes;

  explicit Integers(Text& text) : argument(text.number()), bytes(text.number()) {}
  explicit operator bool() const { return argument >= 0; }

  template <class Use>
  ALWAYS_INLINE void with(const int64_t* arguments, Use use) const {
    if (bytes == 8) use(reinterpret_cast<const int64_t*>(arguments[argument]));
    else use(reinterpret_cast<const std::int32_t*>(arguments[argument]));
  }
  int64_t at(const int64_t* arguments, int64_t index) const {
    int64_t value;
    with(arguments, [&](auto* values) { value = values[index]; });
    return value;
  }
};

}  // namespace recexport
