// Replacing weights and rows. Everything is checked and encoded before anything changes.
#include "update.h"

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

std::vector<int64_t> row_numbers(const Table& table, const recexport_change& change, const std::string& what) {
  std::vector<int64_t> rows(change.values.shape[0]);
  std::iota(rows.begin(), rows.end(), int64_t(0));
  if (!change.rows) return rows;
  for (std::size_t at = 0; at < rows.size(); ++at) {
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

// Calls `use` with each row's number and its values in float32.
template <class Use>
void for_each_row(const NewRows& rows, Use use) {
  const int64_t dim = rows.table.dim, pitch = dim * element_size(rows.values.dtype);
  std::vector<float> floats(rows.numbers.empty() ? 0 : dim);
  for (std::size_t at = 0; at < rows.numbers.size(); ++at) {
    const char* const given = static_cast<char*>(rows.values.data) + at * pitch;
    convert(given, rows.values.dtype, floats.data(), RECEXPORT_FLOAT32, dim);
    use(rows.numbers[at], floats.data());
  }
}

NewRows checked_rows(const Table& table, const recexport_change& change) {
  const std::string what = "table " + in_quotes(table.name);
  const Tensor& values = change.values;
  check_well_formed(values, what);
  const int64_t count = change.rows && values.rank ? values.shape[0] : table.rows;
  if (!is_floating(values.dtype) || values.rank != 2 || values.shape[0] != count || values.shape[1] != table.dim) {
    bad_input(what, " takes floats of shape [", count, ", ", table.dim, "], not ", type_text(values));
  }
  NewRows rows{table, values, row_numbers(table, change, what)};
  for_each_row(rows, [&](int64_t number, const float* floats) {
    if (table.can_encode(floats, table.dim)) return;
    bad_input(what, ": the values of row ", number, " are not finite, or are too large for its format");
  });
  return rows;
}

Stored in_type_of(const Tensor& old, const recexport_change& change) {
  const std::string what = "weight " + in_quotes(change.weight);
  const Tensor& given = change.values;
  check_well_formed(given, what);
  if (!same_shape(given, old) || (given.dtype != old.dtype && !(is_floating(given.dtype) && is_floating(old.dtype)))) {
    bad_input(what, " is ", type_text(old), ", not ", type_text(given));
  }
  return given.dtype == old.dtype ? Stored{given, nullptr} : copy_of(given, old.dtype);
}

bool differ(const Tensor& a, const Tensor& b) { return elements(a) && std::memcmp(a.data, b.data, bytes_of(a)); }

// Refuses to change a weight that something was computed from before export, unless that is replaced too.
void refuse_stale_caches(const Update& update, const Binding& binding, const std::vector<std::string>& names,
                         const Fields& state_dict) {
  std::vector<bool> has_new_rows(names.size());
  for (const NewRows& rows : update.rows) {
    for (const auto& place : places_of(rows.table, binding)) {
      if (!rows.numbers.empty()) has_new_rows[place.first] = true;
    }
  }
  for (std::size_t source = 0; source < names.size(); ++source) {
    const std::string& name = names[source];
    if (!state_dict.has(name) || !state_dict[name].has("cached_in")) continue;
    const auto& given = update.weights[source];
    if (!has_new_rows[source] && !(given && differ(given->tensor, binding.weights[source].tensor))) continue;
    for (const std::string& cache : state_dict[name]["cached_in"].names()) {
      const std::size_t number = std::find(names.begin(), names.end(), cache) - names.begin();
      const bool is_weight = number < names.size();
      if (is_weight && (has_new_rows[number] || update.weights[number])) continue;
      bad_input(in_quotes(cache), " may have been computed from ", in_quotes(name),
                " before export, and would go stale. ",
                is_weight ? text("Pass it too, recomputed or unchanged: in Python, weights=model.state_dict() | {",
                                 in_quotes(cache), ": value}")
                          : text("Export has fixed it: export again, or leave ", in_quotes(name), " out"));
    }
  }
}

void encode_rows(const Binding& binding, const NewRows& rows, std::vector<Write>& writes) {
  const Table& table = rows.table;
  const auto places = places_of(table, binding);
  const std::size_t first = writes.size();
  for (std::size_t number = 0; number < places.size(); ++number) {
    writes.push_back({places[number].first, table.row_bytes(table.shards[number].dim), {}, {}});
  }
  for_each_row(rows, [&](int64_t row_in_table, const float* floats) {
    for (std::size_t number = 0; number < places.size(); ++number) {
      const Shard& shard = table.shards[number];
      const int64_t row = row_in_table - shard.first_row;
      if (row < 0 || row >= shard.rows) continue;
      Write& write = writes[first + number];
      write.offsets.push_back(places[number].second + row * shard.pitch);
      write.content.resize(write.content.size() + write.row_bytes);
      table.encode(floats + shard.first_column, shard.dim, &write.content[write.content.size() - write.row_bytes]);
    }
  });
}

[[noreturn]] void refuse_fixed(const std::string& name) {
  bad_input("the plan was written for the values of weight ", in_quotes(name),
            ": change it in the program that recexport.load gives, and save that");
}

// The plan gives a reason for each of the model's tables whose rows the library cannot write.
void refuse_unwritable(const Fields& plan, const char* table) {
  if (!table || !plan.has("unwritable_tables") || !plan["unwritable_tables"].has(table)) return;
  bad_input("the library cannot write the rows of table ", in_quotes(table), ", since ",
            plan["unwritable_tables"][table].word(), ": replace its weights instead, or use recexport.load");
}

}  // namespace

std::size_t weight_named(const std::vector<std::string>& names, const char* name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) bad_input("the program has no weight ", in_quotes(name));
  return found - names.begin();
}

Update::Update(const Binding& binding, const std::vector<std::string>& names, const std::vector<Stored>& first,
               const std::optional<Fields>& state_dict, const recexport_change* changes, std::size_t count)
    : weights(names.size()) {
  for (const recexport_change* change = changes; change != changes + count; ++change) {
    if (!change->weight == !change->table) bad_input("a change must name a weight or a table, and not both");
    if (change->table) {
      rows.push_back(checked_rows(table_named(binding, change->table), *change));
      continue;
    }
    const std::size_t number = weight_named(names, change->weight);
    weights[number] = in_type_of(binding.weights[number].tensor, *change);
    check_values(binding, number, change->weight, weights[number]->tensor, first[number].tensor);
  }
  if (state_dict) refuse_stale_caches(*this, binding, names, *state_dict);
}

void Model::update(const recexport_change* changes, std::size_t count) {
  const std::lock_guard one_at_a_time(updating_);
  require_files_unchanged();
  for (std::size_t at = 0; at < count; ++at) refuse_unwritable(plan_, changes[at].table);
  const Update checked(*binding_, weight_names, first_weights_, state_dict_, changes, count);
  std::vector<Stored> weights = binding_->weights;
  for (std::size_t number = 0; number < weights.size(); ++number) {
    const auto& given = checked.weights[number];
    if (!given) continue;
    if (!is_fixed_[number]) weights[number] = given->owner ? *given : copy_of(given->tensor, given->tensor.dtype);
    else if (differ(given->tensor, weights[number].tensor)) refuse_fixed(weight_names[number]);
  }
  std::vector<Write> writes;
  for (const NewRows& rows : checked.rows) encode_rows(*binding_, rows, writes);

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
