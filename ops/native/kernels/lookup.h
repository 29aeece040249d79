// The lookups. Each first turns all of a tile's ids into addresses, so that it can then prefetch a fixed
// distance ahead, across bags and tables alike.
#pragma once

#include "rows.h"

namespace recexport {
namespace {

constexpr int64_t kPrefetchDistance = 96;
constexpr int64_t kWorkPerId = 400;

class Addresses {
 public:
  explicit Addresses(int64_t count) {
    // Inverse indices can repeat a long bag without limit.
    if (count > 1 << 26) bad_input("a few samples look up ", count, " rows, over the limit of ", 1 << 26);
    static thread_local Reusable<Row> memory;
    next_ = end_ = memory.with_room_for(count + kPrefetchDistance);
  }

  // Returns the position of the first bad id, or -1.
  ALWAYS_INLINE int64_t append(const Block& block, const Tensor& ids, int64_t first, int64_t count) {
    int64_t bad;
    with_indices(ids, [&](auto* all) { bad = block.resolve(all + first, count, end_); });
    end_ += count;
    return bad < 0 ? -1 : first + bad;
  }

  void append(const Block& block, const Bags& bags, int64_t first, int64_t count) {
    if (const int64_t bad = append(block, bags.ids, first, count); bad >= 0)
      bags.refuse_id(*block.table, block.key, bad);
  }

  void append_nothing() { *end_++ = nullptr; }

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

// Decodes consecutive rows into separate rows of the result.
inline void copy_rows(const Block& block, const Row* rows, int64_t count, float* to, int64_t stride) {
  const int64_t bytes = block.row_bytes;
  for_each_span(block, [&](const auto empty) {
    for (int64_t i = 0; i < count; ++i) {
      auto sum = empty;
      if (empty.column == 0) prefetch_ahead(rows + i, bytes);
      if (rows[i]) sum.add(rows[i], 1.f);
      sum.write(to + block.column + i * stride, 1.f);
    }
  });
}

// A step that reads one bag of a jagged batch for each row.
struct BySample : Step {
  std::size_t batch;

  BySample(const Fields& fields, StepScope& scope) : batch(scope.batch(fields["batch"])) {}

  int64_t prepare(const Frame& frame, int64_t rows) const override {
    const int64_t samples = frame.all_bags()[batch].samples;
    if (samples != rows) bad_shapes(samples, " bags for ", rows, " rows");
    return frame.all_bags()[batch].count * kWorkPerId;
  }

  Blocks blocks_from(const Fields& fields, StepScope& scope) const {
    return {fields, scope.function.constants, scope.function.batches[batch]->keys.size()};
  }
};

// Each sample's length of one key.
struct Lengths : BySample {
  int64_t key;
  View out;

  Lengths(const Fields& fields, StepScope& scope)
      : BySample(fields, scope), key(scope.key(batch, fields["key"])), out(fields["out"], scope, Access::write, {1}) {}

  void run(const Tile& tile) const override {
    float* to = out.at(tile);
    for (int64_t row = 0; row < tile.rows; ++row) {
      const auto* bag = tile.batches[batch].bag(key, tile.first + row);
      to[row * out.row_stride] = float(bag[1] - bag[0]);
    }
  }
};

struct Pool : BySample {
  int64_t weights;  // a value, or -1
  Blocks blocks;
  View out;

  Pool(const Fields& fields, StepScope& scope)
      : BySample(fields, scope), weights(fields.has("weights") ? scope.function.value(fields["weights"]) : -1),
        blocks(blocks_from(fields, scope)), out(fields["out"], scope, Access::write, {1}, {{blocks.width}}) {}

  int64_t prepare(const Frame& frame, int64_t rows) const override {
    const Bags& bags = frame.all_bags()[batch];
    if (weights >= 0 && (frame.at(weights).dtype != RECEXPORT_FLOAT32 || !same_shape(frame.at(weights), bags.ids))) {
      bad_input("there are ", type_text(frame.at(weights)), " weights for ", bags.count, " ids");
    }
    return BySample::prepare(frame, rows);
  }

  void run(const Tile& tile) const override {
    const Bags& bags = tile.batches[batch];
    const int64_t id_bytes = element_size(bags.ids.dtype);
    int64_t count = 0;
    for (const Block& block : blocks) {
      for_each_run(tile, block, [&](int64_t first, int64_t size) {
        count += size;
        // Each key's ids are a short run of their own, which the hardware would not see coming.
        const auto start = reinterpret_cast<std::uintptr_t>(bags.ids.data) + first * id_bytes;
        const int64_t bytes = std::min<int64_t>(size * id_bytes, 256);
        for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);
      });
    }
    Addresses addresses(count);
    for (const Block& block : blocks) {
      for_each_run(tile, block, [&](int64_t first, int64_t size) { addresses.append(block, bags, first, size); });
    }
    addresses.start();
    for (const Block& block : blocks) {
      count = 0;
      for_each_run(tile, block, [&](int64_t, int64_t size) { count += size; });
      block.maximum ? pool_maxima(tile, block, addresses.take(count)) : pool(tile, block, addresses.take(count));
    }
  }

 private:
  // The runs of consecutive ids that the tile's samples have of the block's key.
  template <class Use>
  ALWAYS_INLINE void for_each_run(const Tile& tile, const Block& block, Use use) const {
    const Bags& bags = tile.batches[batch];
    const int64_t together = bags.is_variable ? 1 : tile.rows;
    for (int64_t row = 0; row < tile.rows; row += together) {
      const auto* bag = bags.bag(block.key, tile.first + row);
      use(bag[0], bag[together] - bag[0]);
    }
  }

  void pool(const Tile& tile, const Block& block, const Row* rows) const {
    const Bags& bags = tile.batches[batch];
    const auto* scales = weights < 0 ? nullptr : static_cast<const float*>(tile.values[weights].data);
    float* const first = out.at(tile) + block.column;
    const int64_t bytes = block.row_bytes, stride = out.row_stride, samples = tile.rows;
    const bool mean = block.mean, variable = bags.is_variable;
    const auto* const own = bags.offsets + bags.first_bag[block.key];
    for_each_span(block, [&](const auto empty) {
      const Row* row = rows;
      for (int64_t sample = 0; sample < samples; ++sample) {
        const auto* bag = variable ? bags.bag(block.key, tile.first + sample) : own + tile.first + sample;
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

  // A bag with no rows gives zeros.
  __attribute__((noinline)) void pool_maxima(const Tile& tile, const Block& block, const Row* rows) const {
    for_each_span(block, [&](const auto empty) {
      const Row* row = rows;
      for (int64_t sample = 0; sample < tile.rows; ++sample) {
        const auto* bag = tile.batches[batch].bag(block.key, tile.first + sample);
        auto most = empty;
        int64_t counted = 0;
        for (const Row* end = row + (bag[1] - bag[0]); row < end; ++row) {
          if (empty.column == 0) prefetch_ahead(row, block.row_bytes);
          if (*row) counted++ ? most.keep_larger(*row) : most.add(*row, 1.f);
        }
        most.write(out.at(tile) + block.column + sample * out.row_stride, 1.f);
      }
    });
  }
};

// The value that holds a step's rows as places of a [samples, width] grid, or -1 if its rows are samples.
inline int64_t places_from(const Fields& fields, const StepScope& scope) {
  return fields.has("places") ? scope.function.value(fields["places"]) : -1;
}

inline void check_places(const Tensor& places, int64_t rows, int64_t size) {
  if (places.shape[0] != rows || first_outside(places, 0, rows, size) >= 0) damaged("the plan has a bad token");
}

// Each sample's sequence, cut or padded to `width` rows. An `exact` one must have that many.
struct Padded : BySample {
  int64_t width;
  bool exact;
  float padding;
  int64_t places;
  Blocks blocks;
  View out;

  Padded(const Fields& fields, StepScope& scope)
      : BySample(fields, scope), width(fields["width"].number(1, kMostElements)), exact(fields["exact"].flag()),
        padding(fields["padding"].real()), places(places_from(fields, scope)), blocks(blocks_from(fields, scope)),
        out(fields["out"], scope, Access::write, {1, places < 0 ? width : 1}, {{blocks.width}}) {}

  int64_t prepare(const Frame& frame, int64_t rows) const override {
    if (places < 0) return BySample::prepare(frame, rows);
    check_places(frame.indices(places, 1), rows, std::max<int64_t>(frame.all_bags()[batch].samples, 0) * width);
    return rows * kWorkPerId;
  }

  void run(const Tile& tile) const override {
    const Bags& bags = tile.batches[batch];
    if (places >= 0) return run_at_places(tile, bags);
    const auto kept = [&](const std::uint32_t* bag) { return std::min<int64_t>(bag[1] - bag[0], width); };
    for (const Block& block : blocks) {
      Addresses addresses(tile.rows * width);
      for (int64_t row = 0; row < tile.rows; ++row) {
        const auto* bag = bags.bag(block.key, tile.first + row);
        if (exact && bag[1] - bag[0] != width) {
          bad_input("feature ", in_quotes(bags.batch->keys[block.key]), ": the model takes ", width,
                    " id for each sample, but sample ", tile.first + row, " has ", bag[1] - bag[0]);
        }
        addresses.append(block, bags, bag[0], kept(bag));
      }
      addresses.start();
      for (int64_t row = 0; row < tile.rows; ++row) {
        const int64_t length = kept(bags.bag(block.key, tile.first + row));
        float* to = out.at(tile) + row * out.row_stride;
        copy_rows(block, addresses.take(length), length, to, out.strides[1]);
        pad(to + block.column, length, block.dim);
      }
    }
  }

 private:
  void run_at_places(const Tile& tile, const Bags& bags) const {
    for (const Block& block : blocks) {
      Addresses addresses(tile.rows);
      bool pads = false;
      const auto for_each_token = [&](auto visit) {
        for (int64_t row = 0; row < tile.rows; ++row) {
          const int64_t place = index_at(tile.values[places], tile.first + row), position = place % width;
          const auto* bag = bags.bag(block.key, place / width);
          visit(row, bag[0] + position, bag[0] + position < bag[1]);
        }
      };
      for_each_token([&](int64_t, int64_t id, bool is_there) {
        is_there ? addresses.append(block, bags, id, 1) : addresses.append_nothing(), pads |= !is_there;
      });
      addresses.start();
      copy_rows(block, addresses.take(tile.rows), tile.rows, out.at(tile), out.row_stride);
      if (!pads || padding == 0) continue;
      for_each_token([&](int64_t row, int64_t, bool is_there) {
        if (!is_there) std::fill_n(out.at(tile) + row * out.row_stride + block.column, block.dim, padding);
      });
    }
  }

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
  std::string name;
  int64_t value = -1;  // of the ids, unless they are a constant
  Stored constant;
  int64_t width, places;
  int64_t first_column = 0, columns = 0;  // if the ids are some columns of a matrix, which may be of any type
  bool skips_bad_ids;
  Blocks blocks;
  View out;

  Rows(const Fields& fields, StepScope& scope)
      : name(fields["name"].word()), width(fields["width"].number(1, kMostElements)),
        places(places_from(fields, scope)), skips_bad_ids(fields["skips_bad_ids"].flag()),
        blocks(fields, scope.function.constants, 1),
        out(fields["out"], scope, Access::write, {1, places < 0 ? width : 1}, {{blocks.width}}) {
    if (const Fields ids = fields["ids"]; ids.has("value")) {
      value = scope.function.value(ids["value"]);
    } else {
      constant = copy_of(scope.function.constants.to_copy(ids["constant"]).tensor, RECEXPORT_INT64);
    }
    if (fields.has("columns")) {
      columns = fields["columns"]["in_all"].number(width, kMostElements);
      first_column = fields["columns"]["first"].number(0, columns - width);
      fields.require(value >= 0 && places < 0, "has no matrix to read");
    }
  }

  int64_t prepare(const Frame& frame, int64_t rows) const override {
    const Tensor& ids = value < 0 ? constant.tensor : columns ? frame.at(value) : frame.indices(value);
    if (places < 0 && elements(ids) != rows * std::max(width, columns))
      bad_input(name, " has shape ", shape_text(ids), " for ", rows, " rows");
    if (places < 0) return 0;
    check_places(frame.indices(places, 1), rows, elements(ids));
    // A bad id is refused even at a position that is skipped as padding.
    for (const Block& block : blocks) {
      if (const int64_t bad = skips_bad_ids ? -1 : first_outside(ids, 0, elements(ids), block.limit); bad >= 0) {
        block.table->refuse_id(name, index_at(ids, bad), bad, bad / width);
      }
    }
    return 0;
  }

  void run(const Tile& tile) const override {
    const Tensor& ids = columns ? collected(tile) : value < 0 ? constant.tensor : tile.values[value];
    const int64_t skipped = columns ? tile.first * width : 0;
    for (const Block& block : blocks) {
      const int64_t each = places < 0 ? width : 1;
      Addresses addresses(tile.rows * each);
      const auto append = [&](int64_t first, int64_t count) {
        if (const int64_t bad = addresses.append(block, ids, first - skipped, count); bad >= 0) {
          block.table->refuse_id(name, index_at(ids, bad), bad + skipped, (bad + skipped) / width);
        }
      };
      if (places < 0) append(tile.first * width, tile.rows * width);
      for (int64_t row = 0; places >= 0 && row < tile.rows; ++row)
        append(index_at(tile.values[places], tile.first + row), 1);
      addresses.start();
      if (each == 1) copy_rows(block, addresses.take(tile.rows), tile.rows, out.at(tile), out.row_stride);
      for (int64_t row = 0; each > 1 && row < tile.rows; ++row) {
        copy_rows(block, addresses.take(width), width, out.at(tile) + row * out.row_stride, out.strides[1]);
      }
    }
  }

 private:
  // The tile's own columns, as int64.
  const Tensor& collected(const Tile& tile) const {
    static thread_local Reusable<int64_t> memory;
    static thread_local Tensor ids;
    const Tensor& matrix = tile.values[value];
    const int64_t rows = tile.rows, each = width, pitch = columns, first = tile.first * pitch + first_column;
    int64_t* const to = memory.with_room_for(rows * each);
    ids = {to, RECEXPORT_INT64, 1, {rows * each}};
    const auto collect = [&](auto id_at) {
      for (int64_t column = 0; column < each; ++column) {
        for (int64_t row = 0; row < rows; ++row) to[row * each + column] = id_at(first + row * pitch + column);
      }
    };
    const auto converted = [&](int64_t at) {
      int64_t id;
      convert(static_cast<const char*>(matrix.data) + at * element_size(matrix.dtype), matrix.dtype, &id,
              RECEXPORT_INT64, 1);
      return id;
    };
    if (is_index(matrix.dtype)) {
      with_indices(matrix, [&](auto* all) { collect([=](int64_t at) { return int64_t(all[at]); }); });
    } else if (matrix.dtype == RECEXPORT_FLOAT32) {
      const auto* const all = static_cast<const float*>(matrix.data);
      collect([&](int64_t at) { return std::abs(all[at]) < 0x1p62f ? int64_t(all[at]) : converted(at); });
    } else {
      collect(converted);
    }
    return ids;
  }
};

// The rows of one feature's ids. Here a tile's rows are ids, not samples.
struct Sequence : Step {
  std::size_t batch;
  Blocks blocks;
  View out;

  Sequence(const Fields& fields, StepScope& scope)
      : batch(scope.batch(fields["batch"])),
        blocks(fields, scope.function.constants, scope.function.batches[batch]->keys.size()),
        out(fields["out"], scope, Access::write, {1}, {{blocks.width}}) {}

  int64_t prepare(const Frame& frame, int64_t rows) const override {
    for (const Block& block : blocks) {
      if (frame.all_bags()[batch].ids_of(block.key) != rows) damaged("a sequence has other rows than its region");
    }
    return rows * kWorkPerId;
  }

  void run(const Tile& tile) const override {
    const Bags& bags = tile.batches[batch];
    for (const Block& block : blocks) {
      Addresses addresses(tile.rows);
      addresses.append(block, bags, bags.first_id(block.key) + tile.first, tile.rows);
      addresses.start();
      copy_rows(block, addresses.take(tile.rows), tile.rows, out.at(tile), out.row_stride);
    }
  }
};

}  // namespace
}  // namespace recexport
