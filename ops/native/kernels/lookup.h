// The lookups. Each first turns all of a tile's ids into addresses, so that it can then prefetch a fixed
// distance ahead, across bags and tables alike.
#pragma once

#include "batch.h"
#include "table.h"

namespace recexport {

constexpr int64_t kPrefetchDistance = 96;

class Addresses {
 public:
  explicit Addresses(int64_t count) {
    // Inverse indices can repeat a long bag without limit. torch pools such a bag once.
    if (count > 1 << 26) throw Refused{};
    static thread_local Reusable<Row> memory;
    next_ = end_ = memory.with_room_for(count + kPrefetchDistance);
  }

  void append(const Table& table, const Integers& ids, const int64_t* arguments, int64_t first, int64_t count) {
    ids.with(arguments, [&](auto* all) { table.resolve(all + first, count, end_); });
    end_ += count;
  }

  void start() {
    std::fill_n(end_, kPrefetchDistance, nullptr);
    for (const Row* row = next_; row < std::min(end_, next_ + kPrefetchDistance); ++row) __builtin_prefetch(*row);
  }

  const Row* take(int64_t count) { return std::exchange(next_, next_ + count); }

 private:
  Row *next_, *end_;
};

ALWAYS_INLINE void prefetch_ahead(const Row* row, int64_t bytes) {
  const auto start = reinterpret_cast<std::uintptr_t>(row[kPrefetchDistance]);
  __builtin_prefetch(reinterpret_cast<const void*>(start));
  if (bytes <= 32) return;
  for (int64_t at = 64; at < bytes - 1; at += 64) __builtin_prefetch(reinterpret_cast<const void*>(start + at));
  __builtin_prefetch(reinterpret_cast<const void*>(start + bytes - 1));
}

// Consecutive rows, each to its own place.
inline void copy_rows(const Table& table, const Row* rows, int64_t count, float* to, int64_t stride) {
  const int64_t bytes = table.row_bytes;
  for_each_span(table, [&](const auto empty) {
    for (int64_t i = 0; i < count; ++i) {
      auto sum = empty;
      if (empty.column == 0) prefetch_ahead(rows + i, bytes);
      if (rows[i]) sum.add(rows[i], 1.f);
      sum.write(to + table.column + i * stride, 1.f);
    }
  });
}

struct Pool : Step {
  int64_t batch, weights;
  std::vector<Table> tables;
  View out;

  explicit Pool(Text& text) : batch(text.number()), weights(text.number()), tables(text.parts<Table>()), out(text) {}

  void run(const Tile& tile) const override {
    const Bags& bags = tile.batches[batch];
    int64_t count = 0;
    for (const Table& table : tables) {
      for_each_run(tile, table, [&](int64_t first, int64_t size) {
        count += size;
        // Each key's ids are a short run of their own, which the hardware would not see coming.
        const auto start = std::uintptr_t(tile.arguments[bags.batch->ids.argument] + first * bags.batch->ids.bytes);
        const int64_t bytes = std::min<int64_t>(size * bags.batch->ids.bytes, 256);
        for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);
      });
    }
    Addresses addresses(count);
    for (const Table& table : tables) {
      for_each_run(tile, table, [&](int64_t first, int64_t size) {
        addresses.append(table, bags.batch->ids, tile.arguments, first, size);
      });
    }
    addresses.start();
    for (const Table& table : tables) {
      count = 0;
      for_each_run(tile, table, [&](int64_t, int64_t size) { count += size; });
      pool(tile, table, addresses.take(count));
    }
  }

 private:
  // The runs of consecutive ids that the tile's samples have of the table's key.
  template <class Use>
  ALWAYS_INLINE void for_each_run(const Tile& tile, const Table& table, Use use) const {
    const Bags& bags = tile.batches[batch];
    const int64_t together = bags.batch->inverse ? 1 : tile.rows;
    for (int64_t row = 0; row < tile.rows; row += together) {
      const auto* bag = bags.bag(table.key, tile.first + row);
      use(bag[0], bag[together] - bag[0]);
    }
  }

  void pool(const Tile& tile, const Table& table, const Row* rows) const {
    const Bags& bags = tile.batches[batch];
    const auto* scales = weights < 0 ? nullptr : reinterpret_cast<const float*>(tile.arguments[weights]);
    float* const first = out.at(tile) + table.column;
    const int64_t bytes = table.row_bytes, stride = out.row_stride, samples = tile.rows;
    const bool mean = table.mean, variable = bool(bags.batch->inverse);
    const auto* const own = bags.offsets + bags.first_bag[table.key];
    for_each_span(table, [&](const auto empty) {
      const Row* row = rows;
      for (int64_t sample = 0; sample < samples; ++sample) {
        const auto* bag = variable ? bags.bag(table.key, tile.first + sample) : own + tile.first + sample;
        auto sum = empty;
        int64_t counted = 0;
        for (int64_t at = bag[0], end = bag[1]; at < end; ++at, ++row) {
          if (empty.column == 0) prefetch_ahead(row, bytes);
          if (__builtin_expect(*row != nullptr, 1)) sum.add(*row, scales ? scales[at] : 1.f), ++counted;
        }
        sum.write(first + sample * stride, mean && counted ? 1.f / float(counted) : 1.f);
      }
    });
  }
};

// Each sample's sequence, cut or padded to `width` rows. An `exact` one must have that many.
struct Padded : Step {
  int64_t batch, width;
  bool exact;
  float padding;
  std::vector<Table> tables;  // the column blocks of one table
  View out;

  explicit Padded(Text& text)
      : batch(text.number()), width(text.number()), exact(text.number()), padding(text.real()),
        tables(text.parts<Table>()), out(text) {}

  void run(const Tile& tile) const override {
    const Bags& bags = tile.batches[batch];
    const auto kept = [&](const std::uint32_t* bag) { return std::min<int64_t>(bag[1] - bag[0], width); };
    for (const Table& table : tables) {
      Addresses addresses(tile.rows * width);
      for (int64_t row = 0; row < tile.rows; ++row) {
        const auto* bag = bags.bag(table.key, tile.first + row);
        if (exact && bag[1] - bag[0] != width) throw Refused{};
        addresses.append(table, bags.batch->ids, tile.arguments, bag[0], kept(bag));
      }
      addresses.start();
      for (int64_t row = 0; row < tile.rows; ++row) {
        const int64_t length = kept(bags.bag(table.key, tile.first + row));
        float* to = out.at(tile) + row * out.row_stride;
        copy_rows(table, addresses.take(length), length, to, out.strides[1]);
        pad(to + table.column, length, table.dim);
      }
    }
  }

 private:
  void pad(float* to, int64_t length, int64_t dim) const {
    const int64_t stride = out.strides[1], end = width;
    const Floats filler = splat(padding);
    for (int64_t at = 0; at < dim; at += kLanes) {
      for (int64_t position = length; position < end; ++position)
        store(to + position * stride + at, filler, lanes_at(at, dim));
    }
  }
};

// A row for each id of a plain tensor that has `width` ids for each sample.
struct Rows : Step {
  Integers ids;
  int64_t width;
  std::vector<Table> tables;
  View out;

  explicit Rows(Text& text) : ids(text), width(text.number()), tables(text.parts<Table>()), out(text) {}

  void run(const Tile& tile) const override {
    for (const Table& table : tables) {
      Addresses addresses(tile.rows * width);
      addresses.append(table, ids, tile.arguments, tile.first * width, tile.rows * width);
      addresses.start();
      for (int64_t row = 0; row < tile.rows; ++row) {
        copy_rows(table, addresses.take(width), width, out.at(tile) + row * out.row_stride, out.strides[1]);
      }
    }
  }
};

// The rows of several features' ids, one feature after another. Here a tile's rows are ids, not samples.
struct Sequences : Step {
  int64_t batch;
  std::vector<Table> tables;
  View out;

  explicit Sequences(Text& text) : batch(text.number()), tables(text.parts<Table>()), out(text) {}

  void run(const Tile& tile) const override {
    const Bags& bags = tile.batches[batch];
    int64_t start = 0, end = 0;
    for (const Table& table : tables) {
      if (table.column == 0) start = end, end += bags.ids_of(table.key);
      const int64_t first = std::max(start, tile.first), count = std::min(end, tile.first + tile.rows) - first;
      if (count <= 0) continue;
      Addresses addresses(count);
      addresses.append(table, bags.batch->ids, tile.arguments, bags.first_id(table.key) + first - start, count);
      addresses.start();
      copy_rows(table, addresses.take(count), count, out.at(tile) + (first - tile.first) * out.row_stride,
                out.row_stride);
    }
  }
};

}  // namespace recexport
