#include "table.h"

#include <cmath>

#include "constants.h"

namespace recexport {
namespace {

void encode_fp8(const std::vector<float>& codebook, const float* values, int64_t count, std::uint8_t* to) {
  for (int64_t i = 0; i < count; ++i) {
    int code = 0;
    while (code < 127 && (codebook[code] + codebook[code + 1]) / 2 < std::abs(values[i])) ++code;
    to[i] = std::uint8_t(code + 128 * (values[i] < 0));
  }
}

void encode_integers(const Table& table, int bits, const float* values, int64_t count, std::uint8_t* row) {
  const auto [least, most] = std::minmax_element(values, values + count);
  const auto stored = [&](float x) { return table.scale_dtype() == RECEXPORT_FLOAT32 ? x : from_half(to_half(x)); };
  const float top = float((1 << bits) - 1), bias = stored(*least);
  float scale = stored((*most - bias) / top);
  if (scale == 0) scale = 1;
  const float scale_and_bias[] = {scale, bias}, inverse = 1 / scale;
  alignas(float) char bytes[sizeof scale_and_bias];
  convert(scale_and_bias, RECEXPORT_FLOAT32, bytes, table.scale_dtype(), 2);
  std::memset(row, 0, table.row_bytes(count));
  std::memcpy(row + table.scale_at(count), bytes, 2 * element_size(table.scale_dtype()));
  for (int64_t i = 0; i < count; ++i) {
    const int code = int(std::clamp(std::nearbyint((values[i] - bias) * inverse), 0.f, top));
    row[table.codes_at() + i * bits / 8] |= code << (i * bits % 8);
  }
}

}  // namespace

Table::Table(const Fields& fields, Constants& constants)
    : name(fields["name"].word()),
      format(Format(fields["format"].choice({"fp32", "fp16", "bf16", "fp8", "int8", "int4", "int2"}))),
      scales_last(format >= Format::int8 && fields.has("scales_last") && fields["scales_last"].flag()),
      rows(fields["rows"].number(1)), dim(fields["dim"].number(1, kMostElements)), limit(rows),
      padding_id(fields.has("padding_id") ? fields["padding_id"].number(-kLargest) : -1) {
  const auto part_of = [&](const Fields& place, int64_t bytes) {
    const Stored& whole = held_.emplace_back(constants.in_place(place["constant"]));
    const int64_t offset = place["offset"].number();
    place.require(offset + bytes <= bytes_of(whole.tensor), "ends past its constant");
    return whole.as<std::uint8_t>() + offset;
  };
  if (fields.has("pruning")) {
    const Fields map = fields["pruning"];
    limit = map["ids"].number(1);
    pruning = vector_of(constants.in_place(map["constant"]).tensor.dtype, limit);
    map.require(is_index(pruning.dtype) && map["offset"].number() % element_size(pruning.dtype) == 0, "is no index");
    pruning.data = part_of(map, bytes_of(pruning));
  }
  if (format == Format::fp8) {
    for (const Fields& value : fields["codebook"].list()) codebook.push_back(value.real());
    fields.require(codebook.size() == 256, "lacks a value for each code");
  }
  for (const Fields& each : fields["shards"].list()) {
    Shard& shard = shards.emplace_back();
    shard.constant = std::size_t(each["constant"].number()), shard.offset = each["offset"].number();
    shard.first_row = each["first_row"].number(0, rows - 1),
    shard.rows = each["rows"].number(1, rows - shard.first_row);
    shard.first_column = each["first_column"].number(0, dim - 1);
    shard.dim = each["dim"].number(1, dim - shard.first_column),
    shard.pitch = each["pitch"].number(row_bytes(shard.dim));
    each.require(shard.dim * bits() % 8 == 0, "ends within a byte");
    shard.data = part_of(each, times(shard.rows - 1, shard.pitch) + row_bytes(shard.dim));
  }
}

int Table::bits() const {
  constexpr int of_format[] = {32, 16, 16, 8, 8, 4, 2};
  return of_format[int(format)];
}

int64_t Table::row_bytes(int64_t columns) const {
  return (format >= Format::int8 ? 2 * element_size(scale_dtype()) : 0) + columns * bits() / 8;
}

bool Table::can_encode(const float* values, int64_t count) const {
  constexpr float bounds[] = {INFINITY, 65520.f, 0x1.ffp127f, INFINITY, 32000.f, 32000.f, 32000.f};
  return std::all_of(values, values + count, [&](float value) { return std::abs(value) < bounds[int(format)]; });
}

void Table::encode(const float* values, int64_t columns, std::uint8_t* to) const {
  if (format == Format::fp8) return encode_fp8(codebook, values, columns, to);
  if (format >= Format::int8) return encode_integers(*this, bits(), values, columns, to);
  constexpr int dtypes[] = {RECEXPORT_FLOAT32, RECEXPORT_FLOAT16, RECEXPORT_BFLOAT16};
  convert(values, RECEXPORT_FLOAT32, to, dtypes[int(format)], columns);
}

void Table::refuse_id(const std::string& feature, int64_t id, int64_t position, int64_t sample) const {
  bad_input("feature ", in_quotes(feature), ": id ", id, " at position ", position, " is outside table ",
            in_quotes(name), ", of ids [0, ", limit, ")", sample < 0 ? "" : text("; it is in sample ", sample));
}

}  // namespace recexport
