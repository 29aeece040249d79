// Replacing weights and rows. Everything is checked and encoded before anything changes.
#include <numeric>

#include "values.h"

namespace recexport {
namespace {

// Stored rows for one shard.
struct Write {
  std::size_t weight;
  int64_t row_bytes;
  std::vector<int64_t> offsets;  // in the weight
  std::vector<std::uint8_t> content;

  void apply(const Stored& to) const {
    for (std::size_t row = 0; row < offsets.size(); ++row) {
      std::memcpy(to.as<char>() + offsets[row], &content[row * row_bytes], row_bytes);
    }
  }
};

// The weight and the offset of each shard, or none for a table that is computed from weights.
std::vector<std::pair<std::size_t, int64_t>> places_of(const Table& table, const Binding& binding) {
  std::vector<std::pair<std::size_t, int64_t>> places;
  for (const Shard& shard : table.shards) {
    const auto& place = binding.places[shard.constant];
    if (!place) return {};
    places.emplace_back(place->weight, place->offset + shard.offset);
  }
  return places;
}

const Table& table_named(const Binding& binding, const std::string& name) {
  const Table* found = nullptr;
  std::vector<std::string> names;
  for (const auto& table : binding.tables) {
    if (places_of(*table, binding).empty()) continue;
    names.push_back(table->name);
    if (table->name != name) continue;
    if (found && places_of(*found, binding) != places_of(*table, binding)) {
      bad_input("several tables are named ", in_quotes(name), ": replace their weights instead");
    }
    found = table.get();
  }
  if (!found)
    bad_input("the program has no table ", in_quotes(name), "; it has ", names.empty() ? "none" : some_of(names));
  return *found;
}

std::vector<int64_t> checked_rows(const Table& table, const recexport_change& change, const std::string& what) {
  const Tensor& values = change.values;
  const int64_t count = change.rows && values.rank ? values.shape[0] : table.rows;
  if (!is_floating(values.dtype) || values.rank != 2 || values.shape[0] != count || values.shape[1] != table.dim) {
    bad_input(what, " takes floats of shape [", count, ", ", table.dim, "], not ", type_text(values));
  }
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), int64_t(0));
  if (!change.rows) return rows;
  for (int64_t at = 0; at < count; ++at) {
    if ((rows[at] = change.rows[at]) < 0 || rows[at] >= table.rows) {
      bad_input(what, ": row ", rows[at], " at position ", at, " is outside its ", table.rows, " rows");
    }
  }
  std::vector<int64_t> sorted = rows;
  std::sort(sorted.begin(), sorted.end());
  if (const auto twice = std::adjacent_find(sorted.begin(), sorted.end()); twice != sorted.end()) {
    bad_input(what, ": row ", *twice, " is given twice");
  }
  return rows;
}

void encode_rows(const Binding& binding, const recexport_change& change, std::vector<Write>& writes) {
  const Table& table = table_named(binding, change.table);
  const std::string what = "table " + in_quotes(table.name);
  check_well_formed(change.values, what);
  const std::vector<int64_t> rows = checked_rows(table, change, what);
  const auto places = places_of(table, binding);
  const std::size_t first = writes.size();
  for (std::size_t number = 0; number < places.size(); ++number) {
    writes.push_back({places[number].first, table.row_bytes(table.shards[number].dim), {}, {}});
  }
  std::vector<float> floats(rows.empty() ? 0 : table.dim);
  const int64_t pitch = table.dim * element_size(change.values.dtype);
  for (std::size_t at = 0; at < rows.size(); ++at) {
    const char* given = static_cast<const char*>(change.values.data) + at * pitch;
    convert(given, change.values.dtype, floats.data(), RECEXPORT_FLOAT32, table.dim);
    if (!table.can_encode(floats.data(), table.dim)) {
      bad_input(what, ": the values of row ", rows[at], " are not finite, or are too large for its format");
    }
    for (std::size_t number = 0; number < places.size(); ++number) {
      const Shard& shard = table.shards[number];
      const int64_t row = rows[at] - shard.first_row;
      if (row < 0 || row >= shard.rows) continue;
      Write& write = writes[first + number];
      write.offsets.push_back(places[number].second + row * shard.pitch);
      write.content.resize(write.content.size() + write.row_bytes);
      table.encode(&floats[shard.first_column], shard.dim, &write.content[write.content.size() - write.row_bytes]);
    }
  }
}

[[noreturn]] void refuse_fixed(const std::string& name) {
  bad_input("the plan was written for the values of weight ", in_quotes(name),
            ": change it in the program that recexport.load gives, and save that");
}

}  // namespace

void Model::replace_weight(const recexport_change& change, std::vector<Stored>& weights) const {
  const std::size_t number = weight_named(change.weight);
  const std::string what = "weight " + in_quotes(change.weight);
  const Tensor &given = change.values, old = binding_->weights[number].tensor;
  check_well_formed(given, what);
  if (!same_shape(given, old) || (given.dtype != old.dtype && !(is_floating(given.dtype) && is_floating(old.dtype)))) {
    bad_input(what, " is ", type_text(old), ", not ", type_text(given));
  }
  Stored copy = copy_of(given, old.dtype);
  check_values(*binding_, number, change.weight, copy.tensor, first_weights_[number].tensor);
  if (!is_fixed_[number]) weights[number] = std::move(copy);
  else if (std::memcmp(copy.tensor.data, old.data, bytes_of(old))) refuse_fixed(change.weight);
}

// plugin/runtime/changes.py describes the record.
void Model::refuse_stale_caches(const std::vector<Stored>& weights, const std::vector<bool>& has_new_rows) const {
  const auto is_given = [&](std::size_t number) {
    return has_new_rows[number] || weights[number].tensor.data != binding_->weights[number].tensor.data;
  };
  for (std::size_t source = 0; state_dict_ && source < weights.size(); ++source) {
    const std::string& name = weight_names[source];
    if (!state_dict_->has(name) || !(*state_dict_)[name].has("cached_in") || !is_given(source)) continue;
    const Tensor& old = binding_->weights[source].tensor;
    if (!has_new_rows[source] && !std::memcmp(weights[source].tensor.data, old.data, bytes_of(old))) continue;
    for (std::size_t cache = 0; cache < weights.size(); ++cache) {
      if (!(*state_dict_)[name]["cached_in"].has(weight_names[cache]) || is_given(cache)) continue;
      bad_input(in_quotes(weight_names[cache]), " may have been computed from ", in_quotes(name),
                " before export, and would go stale: replace it too, or clear that cache and export again");
    }
  }
}

void Model::update(const recexport_change* changes, std::size_t count) {
  const std::lock_guard one_at_a_time(updating_);
  require_files_unchanged();
  std::vector<Stored> weights = binding_->weights;
  std::vector<Write> writes;
  for (const recexport_change* change = changes; change != changes + count; ++change) {
    if (!change->weight == !change->table) bad_input("a change must name a weight or a table, and not both");
    if (change->weight) replace_weight(*change, weights);
    else encode_rows(*binding_, *change, writes);
  }
  std::vector<bool> has_new_rows(weights.size());
  for (const Write& write : writes) has_new_rows[write.weight] = has_new_rows[write.weight] || !write.offsets.empty();
  refuse_stale_caches(weights, has_new_rows);

  // Rows go in place only where nothing has been computed from the old ones.
  const auto is_new = [&](std::size_t weight) { return weights[weight].owner != binding_->weights[weight].owner; };
  std::vector<const Write*> in_place;
  for (const Write& write : writes) {
    Stored& weight = weights[write.weight];
    if (is_fixed_[write.weight]) refuse_fixed(weight_names[write.weight]);
    if (!is_new(write.weight) && binding_->is_copied[write.weight])
      weight = copy_of(weight.tensor, weight.tensor.dtype);
    if (is_new(write.weight)) write.apply(weight);
    else in_place.push_back(&write);
  }
  std::unique_ptr<const Binding> next;
  for (std::size_t weight = 0; weight < weights.size() && !next; ++weight) {
    if (is_new(weight)) next = std::make_unique<Binding>(plan_, weights, literals_);
  }
  require_files_unchanged();

  const std::lock_guard no_calls(calls_);
  for (const Write* write : in_place) write->apply(weights[write->weight]);
  if (next) binding_.swap(next);
}

}  // namespace recexport
