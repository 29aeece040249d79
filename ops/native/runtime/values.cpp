#include "values.h"

namespace recexport {
namespace {

// `kExponent` has the bits that are all set in an infinity and in a NaN.
template <class Word, Word kExponent>
bool has_new_non_finite(const char* given, const char* first, int64_t count) {
  constexpr Word kMagnitude = Word(~Word(0)) >> 1;
  for (int64_t at = 0; at < count; ++at) {
    const Word word = read<Word>(given + at * sizeof(Word));
    if ((word & kExponent) != kExponent) continue;
    const Word old = read<Word>(first + at * sizeof(Word));
    if (word != old && !((word & kMagnitude) > kExponent && (old & kMagnitude) > kExponent)) return true;
  }
  return false;
}

// Of the `count` floats of this type at byte `offset`.
bool has_new_non_finite(const Tensor& given, const Tensor& first, int dtype, int64_t offset, int64_t count) {
  const char *now = static_cast<char*>(given.data) + offset, *old = static_cast<char*>(first.data) + offset;
  switch (dtype) {
    case RECEXPORT_FLOAT64: return has_new_non_finite<std::uint64_t, 0x7ff0000000000000>(now, old, count);
    case RECEXPORT_FLOAT32: return has_new_non_finite<std::uint32_t, 0x7f800000>(now, old, count);
    case RECEXPORT_BFLOAT16: return has_new_non_finite<std::uint16_t, 0x7f80>(now, old, count);
    case RECEXPORT_FLOAT16: return has_new_non_finite<std::uint16_t, 0x7c00>(now, old, count);
    default: return false;
  }
}

// A row that is held as bytes starts with its floats: its values, or else its scale and bias.
void check_rows(const Table& table, const Shard& shard, int64_t offset, const Tensor& given, const Tensor& first) {
  if (table.format == Format::fp8) return;
  const int dtype = table.format == Format::fp32   ? RECEXPORT_FLOAT32
                    : table.format == Format::bf16 ? RECEXPORT_BFLOAT16
                                                   : RECEXPORT_FLOAT16;
  const int64_t count = table.format >= Format::int8 ? 2 : shard.dim;
  for (int64_t row = 0; row < shard.rows; ++row) {
    if (has_new_non_finite(given, first, dtype, offset + row * shard.pitch, count)) {
      bad_input("table ", in_quotes(table.name), ": the values of row ", shard.first_row + row, " are not finite");
    }
  }
}

bool is_sorted(const Tensor& ids) {
  bool found;
  with_indices(ids, [&](auto* values) { found = std::is_sorted(values, values + elements(ids)); });
  return found;
}

}  // namespace

void check_values(const Binding& binding, std::size_t number, const std::string& name, const Tensor& given,
                  const Tensor& first) {
  if (has_new_non_finite(given, first, given.dtype, 0, elements(given))) {
    bad_input("weight ", in_quotes(name), " has a new value that is not finite, or is too large for ",
              dtype_name(given.dtype));
  }
  if (name.find("_mch_sorted_raw_ids") != name.npos && is_index(given.dtype) && !is_sorted(given)) {
    bad_input("the managed-collision map ", in_quotes(name),
              " is not sorted, as one from several ranks is not: load the state into the unsharded model, which sorts "
              "it, and give that model's state_dict");
  }
  if (is_floating(given.dtype)) return;
  for (const auto& table : binding.tables) {
    for (const Shard& shard : table->shards) {
      const auto& place = binding.places[shard.constant];
      if (place && place->weight == number) check_rows(*table, shard, place->offset + shard.offset, given, first);
    }
  }
}

}  // namespace recexport
