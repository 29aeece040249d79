#include "batch.h"

#include <numeric>

#include "frame.h"

namespace recexport {

int64_t first_outside(const Tensor& tensor, int64_t first, int64_t count, int64_t limit) {
  std::uint64_t signs = 0;  // a form that any CPU's vectors can do
  with_indices(tensor, [&](auto* values) {
    for (int64_t i = first; i < first + count; ++i) {
      const auto value = std::uint64_t(int64_t(values[i]));
      signs |= value | (std::uint64_t(limit - 1) - value);
    }
  });
  if (signs >> 63 == 0) return -1;
  while (index_at(tensor, first) >= 0 && index_at(tensor, first) < limit) ++first;
  return first;
}

Batch::Batch(const Fields& fields, Scope& scope)
    : keys(fields["keys"].words()), ids(scope.value(fields["ids"])), lengths(scope.value(fields["lengths"])),
      strides(fields.has("strides") ? scope.value(fields["strides"]) : -1),
      inverse(fields.has("inverse") ? scope.value(fields["inverse"]) : -1),
      has_all_samples(inverse < int64_t(scope.input_count)) {
  for (const Fields& each : fields["checked"].list()) {
    checked.emplace_back(each["key"].index(keys.size()), scope.constants.table(each["table"]));
  }
}

void find_first_bags(const std::vector<std::string>& keys, const Tensor* strides, int64_t bags, int64_t* first_bag) {
  const auto count = int64_t(keys.size());
  if (strides && elements(*strides) != count)
    bad_input("there are ", elements(*strides), " strides for ", count, " keys");
  first_bag[0] = 0;
  for (int64_t key = 0, even = count ? bags / count : 0; key < count; ++key) {
    const int64_t rows = strides ? index_at(*strides, key) : even;
    if (rows < 0 || rows > bags) {
      bad_input("feature ", in_quotes(keys[key]), ": stride ", rows, " is outside [0, ", bags, "]");
    }
    first_bag[key + 1] = first_bag[key] + rows;
  }
  if (first_bag[count] == bags) return;
  if (strides) bad_input("the strides add up to ", first_bag[count], ", but there are ", bags, " lengths");
  bad_input("there are ", bags, " lengths, which ", count, " keys cannot share");
}

// Refuses lengths that do not cut `count` ids into bags.
static void check_lengths(const std::vector<std::string>& keys, const int64_t* first_bag, const Tensor& lengths,
                          int64_t count) {
  const int64_t bags = first_bag[keys.size()];
  if (const int64_t bag = first_outside(lengths, 0, bags, std::min(count + 1, kLongestBag)); bag >= 0) {
    const int64_t key = std::upper_bound(first_bag, first_bag + keys.size(), bag) - first_bag - 1;
    const int64_t length = index_at(lengths, bag);
    bad_input("feature ", in_quotes(keys[key]), ": length ", length, " at row ", bag - first_bag[key],
              length < 0       ? " is negative"
              : length > count ? text(" exceeds the batch's ", count, " ids")
                               : text(" is over the limit of ", kLongestBag - 1));
  }
  int64_t total = 0;
  with_indices(lengths, [&](auto* values) {
    for (int64_t bag = 0; bag < bags; ++bag) total += values[bag];
  });
  if (total != count)
    bad_input("the lengths of ", some_of(keys), " add up to ", total, ", but there are ", count, " ids");
}

void find_first_ids(const std::vector<std::string>& keys, const int64_t* first_bag, const Tensor& lengths,
                    int64_t count, int64_t* first_id) {
  check_lengths(keys, first_bag, lengths, count);
  first_id[0] = 0;
  with_indices(lengths, [&](auto* each) {
    for (std::size_t key = 0; key < keys.size(); ++key) {
      first_id[key + 1] = std::accumulate(each + first_bag[key], each + first_bag[key + 1], first_id[key]);
    }
  });
}

void Bags::index(const Batch& of, const Frame& frame) {
  const auto keys = int64_t(of.keys.size());
  const Tensor& lengths = frame.indices(of.lengths, of.strides < 0 ? 2 : 1);
  ids = frame.indices(of.ids, 1), count = ids.shape[0], is_variable = of.inverse >= 0;
  if (count > INT32_MAX) bad_input("there are ", count, " ids, over the limit of ", INT32_MAX);
  if (is_variable) inverse = frame.indices(of.inverse, 2);
  if ((of.strides < 0 && lengths.shape[0] != keys) || (is_variable && inverse.shape[0] != keys)) {
    bad_input("the batch does not have a row for each of ", some_of(of.keys));
  }
  samples = is_variable ? inverse.shape[1] : of.strides < 0 ? lengths.shape[1] : -1;
  first_bag = key_memory_.with_room_for(keys + 1);
  find_first_bags(of.keys, of.strides < 0 ? nullptr : &frame.indices(of.strides, 1), elements(lengths), first_bag);
  batch = &of;
  index_bags(lengths);
  if (is_variable) check_inverse();
  for (const auto& [key, table] : of.checked) {
    if (const int64_t at = first_outside(ids, first_id(key), ids_of(key), table->limit); at >= 0)
      refuse_id(*table, key, at);
  }
}

void Bags::index_bags(const Tensor& lengths) {
  const int64_t bags = elements(lengths);
  std::uint32_t* __restrict to = offsets = bag_memory_.with_room_for(bags + 1);
  std::uint64_t total = 0, bits = 0;
  with_indices(lengths, [&](auto* values) {
    for (int64_t bag = 0; bag < bags; ++bag) {
      const auto length = std::uint64_t(int64_t(values[bag]));
      to[bag] = std::uint32_t(total);
      total += length, bits |= length;
    }
  });
  to[bags] = std::uint32_t(total);
  if (bits >= std::uint64_t(kLongestBag) || total != std::uint64_t(count)) {
    check_lengths(batch->keys, first_bag, lengths, count);
  }
}

void Bags::check_inverse() const {
  for (std::size_t key = 0; key < batch->keys.size(); ++key) {
    const int64_t rows = first_bag[key + 1] - first_bag[key], first = key * samples;
    if (const int64_t at = first_outside(inverse, first, samples, rows); at >= 0) {
      bad_input("feature ", in_quotes(batch->keys[key]), ": inverse index ", index_at(inverse, at), " at position ",
                at - first, " is outside its ", rows, " rows");
    }
  }
}

void Bags::refuse_id(const Table& table, int64_t key, int64_t position) const {
  int64_t sample = 0;
  while (sample < samples && !(bag(key, sample)[0] <= position && position < bag(key, sample)[1])) ++sample;
  const bool is_known = sample < samples && batch->has_all_samples;
  table.refuse_id(batch->keys[key], index_at(ids, position), position - first_id(key), is_known ? sample : -1);
}

}  // namespace recexport
