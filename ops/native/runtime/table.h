// An embedding table: its format, and where its rows lie. ops/tables describes the formats.
#pragma once

#include "tensor.h"

namespace recexport {

class Constants;

using Row = const std::uint8_t*;  // null for an id that is as if absent
enum class Format { fp32, fp16, bf16, fp8, int8, int4, int2 };

// A rectangle of a table, within one of the plan's constants.
struct Shard {
  std::size_t constant;
  int64_t offset, pitch;  // in bytes
  int64_t first_row, rows, first_column, dim;
  Row data;
};

struct Table {
  std::string name;
  Format format;
  bool scales_last;  // whether an integer row ends with its scale and bias, as torch's do. FBGEMM's start with them.
  int64_t rows, dim;
  int64_t limit;       // of its ids
  int64_t padding_id;  // or -1
  Tensor pruning{};    // the row of each id, if it has data
  std::vector<float> codebook;
  std::vector<Shard> shards;

  Table(const Fields& fields, Constants& constants);

  int64_t row_bytes(int64_t columns) const;
  // The type of an integer row's scale and bias, and where those and its codes lie.
  int scale_dtype() const { return scales_last && format == Format::int8 ? RECEXPORT_FLOAT32 : RECEXPORT_FLOAT16; }
  int64_t scale_at(int64_t columns) const { return scales_last ? columns * bits() / 8 : 0; }
  int64_t codes_at() const { return scales_last ? 0 : 4; }
  // Whether these values stay finite in the table's format.
  bool can_encode(const float* values, int64_t count) const;
  // Writes `row_bytes(columns)` bytes, the same as the format's `encode` in Python.
  void encode(const float* values, int64_t columns, std::uint8_t* to) const;

  [[noreturn]] void refuse_id(const std::string& feature, int64_t id, int64_t position, int64_t sample) const;

 private:
  int bits() const;
  std::vector<Stored> held_;
};

}  // namespace recexport
