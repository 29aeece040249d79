#include "values.h"

#include <cmath>

namespace recexport {
namespace {

// `kExponent` has the bits that are all set in an infinity and in a NaN.
template <class Word, Word kExponent>
bool has_new_non_finite(const char* given, const char* first, int64_t bytes) {
  constexpr Word kMagnitude = Word(~Word(0)) >> 1;
  for (int64_t at = 0; at < bytes; at += sizeof(Word)) {
    const Word word = read<Word>(given + at);
    if ((word & kExponent) != kExponent) continue;
    const Word old = first ? read<Word>(first + at) : 0;
    if (word != old && !((word & kMagnitude) > kExponent && (old & kMagnitude) > kExponent)) return true;
  }
  return false;
}

// Among the floats of this type in the `bytes` from `offset`. With no `first`, any counts as new.
bool has_new_non_finite(const Tensor& given, const Tensor* first, int dtype, int64_t offset, int64_t bytes) {
  const char* const now = static_cast<char*>(given.data) + offset;
  const char* const old = first ? static_cast<char*>(first->data) + offset : nullptr;
  switch (dtype) {
    case RECEXPORT_COMPLEX128:
    case RECEXPORT_FLOAT64: return has_new_non_finite<std::uint64_t, 0x7ff0000000000000>(now, old, bytes);
    case RECEXPORT_COMPLEX64:
    case RECEXPORT_FLOAT32: return has_new_non_finite<std::uint32_t, 0x7f800000>(now, old, bytes);
    case RECEXPORT_BFLOAT16: return has_new_non_finite<std::uint16_t, 0x7f80>(now, old, bytes);
    case RECEXPORT_FLOAT16: return has_new_non_finite<std::uint16_t, 0x7c00>(now, old, bytes);
  }
  for (int64_t at = 0; is_floating(dtype) && at < bytes; ++at) {  // float8, whose formats each have their own NaN
    float value;
    convert(now + at, dtype, &value, RECEXPORT_FLOAT32, 1);
    if (!std::isfinite(value) && !(old && old[at] == now[at])) return true;
  }
  return false;
}

// The first of a shard's rows that has one, or -1. The floats of a row that is held as bytes are its values, or else
// its scale and bias.
int64_t first_bad_row(const Table& table, const Shard& shard, int64_t offset, const Tensor& given,
                      const Tensor* first) {
  if (table.format == Format::fp8) return -1;
  const int dtype = table.format == Format::fp32   ? RECEXPORT_FLOAT32
                    : table.format == Format::bf16 ? RECEXPORT_BFLOAT16
                                                   : table.scale_dtype();
  const int64_t bytes = table.row_bytes(table.format >= Format::int8 ? 0 : shard.dim);
  offset += table.scale_at(shard.dim);
  for (int64_t row = 0; row < shard.rows; ++row) {
    if (has_new_non_finite(given, first, dtype, offset + row * shard.pitch, bytes)) return shard.first_row + row;
  }
  return -1;
}

// Where a weight has a NaN or an infinity that `first` lacks, as an error's message. It is empty if there is none.
std::string non_finite_in(const Binding& binding, std::size_t number, const std::string& name, const Tensor& given,
                          const Tensor* first) {
  if (has_new_non_finite(given, first, given.dtype, 0, bytes_of(given))) {
    return text("weight ", in_quotes(name), " has a new value that is not finite, or is too large for ",
                dtype_name(given.dtype));
  }
  if (is_floating(given.dtype)) return "";
  for (const auto& table : binding.tables) {
    for (const Shard& shard : table->shards) {
      const auto& place = binding.places[shard.constant];
      if (!place || place->weight != number) continue;
      if (const int64_t row = first_bad_row(*table, shard, place->offset + shard.offset, given, first); row >= 0) {
        return text("table ", in_quotes(table->name), ": the values of row ", row, " are not finite");
      }
    }
  }
  return "";
}

bool is_sorted(const Tensor& ids) {
  bool found;
  with_indices(ids, [&](auto* values) { found = std::is_sorted(values, values + elements(ids)); });
  return found;
}

}  // namespace

void check_values(const Binding& binding, std::size_t number, const std::string& name, const Tensor& given,
                  const Tensor& first) {
  if (const std::string fault = non_finite_in(binding, number, name, given, &first); !fault.empty()) bad_input(fault);
  // TorchRec searches this map by bisection, and sorts it when it loads one.
  if (name.find("_mch_sorted_raw_ids") != name.npos && is_index(given.dtype) && !is_sorted(given)) {
    bad_input("the managed-collision map ", in_quotes(name),
              " is not sorted, as one from several ranks is not: load the state into the unsharded model, which sorts "
              "it, and give that model's state_dict");
  }
}

bool has_non_finite(const Binding& binding, std::size_t number, const Tensor& values) {
  return !non_finite_in(binding, number, "", values, nullptr).empty();
}

}  // namespace recexport
