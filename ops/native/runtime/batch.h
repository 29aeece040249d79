// A jagged batch, checked and indexed once for each call, before any step reads it.
#pragma once

#include "plan.h"

namespace recexport {

// Lengths take part in arithmetic as floats, where they must be exact.
constexpr int64_t kLongestBag = 1 << 22;

struct Batch {
  int64_t keys;
  Integers ids, lengths, strides, inverse;
  int64_t sizes;  // the argument with the number of ids; those of bags and of samples follow it
  // The id limit of each key, or 0. It covers ids that no step reads: those cut off, or in a bag of no sample.
  std::vector<int64_t> limits;

  explicit Batch(Text& text)
      : keys(text.number()), ids(text), lengths(text), strides(text), inverse(text), sizes(text.number()),
        limits(text.numbers()) {}
};

template <class T>
inline bool all_below(const T* values, int64_t count, int64_t limit) {
  std::uint64_t most = 0;
  for (int64_t i = 0; i < count; ++i) most = std::max(most, std::uint64_t(int64_t(values[i])));
  return count == 0 || most < std::uint64_t(limit);
}

struct Bags {
  const Batch* batch = nullptr;
  const int64_t* arguments = nullptr;
  int64_t count = 0, samples = 0;
  int64_t* first_bag = nullptr;      // of each key, and then the number of bags
  std::uint32_t* offsets = nullptr;  // of each bag, and then the number of ids

  void index(const Batch& of, const int64_t* call) {
    batch = &of, arguments = call, count = call[of.sizes], samples = call[of.sizes + 2];
    const int64_t bags = call[of.sizes + 1];
    if (count > INT32_MAX) throw Refused{};
    index_keys(bags);
    of.lengths.with(call, [&](auto* lengths) { index_bags(lengths, bags); });
    for (int64_t key = 0; key < of.keys; ++key) {
      bool good = true;
      if (of.inverse) {
        const int64_t rows = first_bag[key + 1] - first_bag[key];
        of.inverse.with(call, [&](auto* inverse) { good &= all_below(inverse + key * samples, samples, rows); });
      }
      if (!of.limits.empty() && of.limits[key]) {
        of.ids.with(call, [&](auto* ids) { good &= all_below(ids + first_id(key), ids_of(key), of.limits[key]); });
      }
      if (!good) throw Refused{};
    }
  }

  int64_t first_id(int64_t key) const { return offsets[first_bag[key]]; }
  int64_t ids_of(int64_t key) const { return first_id(key + 1) - first_id(key); }

  // The offsets at which one sample's bag starts and ends.
  const std::uint32_t* bag(int64_t key, int64_t sample) const {
    return offsets + first_bag[key] + (batch->inverse ? batch->inverse.at(arguments, key * samples + sample) : sample);
  }

 private:
  void index_keys(int64_t bags) {
    first_bag = key_memory_.with_room_for(batch->keys + 1);
    first_bag[0] = 0;
    for (int64_t key = 0; key < batch->keys; ++key) {
      const int64_t rows = batch->strides ? batch->strides.at(arguments, key) : samples;
      if (rows < 0 || rows > bags) throw Refused{};
      first_bag[key + 1] = first_bag[key] + rows;
    }
    if (first_bag[batch->keys] != bags) throw Refused{};
  }

  template <class T>
  void index_bags(const T* __restrict lengths, int64_t bags) {
    std::uint32_t* __restrict to = offsets = bag_memory_.with_room_for(bags + 1);
    std::uint64_t total = 0, bits = 0;
    for (int64_t bag = 0; bag < bags; ++bag) {
      const auto length = std::uint64_t(int64_t(lengths[bag]));
      to[bag] = std::uint32_t(total);
      total += length, bits |= length;
    }
    to[bags] = std::uint32_t(total);
    if (bits >= std::uint64_t(kLongestBag) || total != std::uint64_t(count)) throw Refused{};
  }

  Reusable<int64_t> key_memory_;
  Reusable<std::uint32_t> bag_memory_;
};

// Each sample's length of one key.
struct Lengths : Step {
  int64_t batch, key;
  View out;

  explicit Lengths(Text& text) : batch(text.number()), key(text.number()), out(text) {}

  void run(const Tile& tile) const override {
    float* to = out.at(tile);
    for (int64_t row = 0; row < tile.rows; ++row) {
      const auto* bag = tile.batches[batch].bag(key, tile.first + row);
      to[row * out.row_stride] = float(bag[1] - bag[0]);
    }
  }
};

}  // namespace recexport
