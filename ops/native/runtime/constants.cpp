#include "constants.h"

#include "region.h"

namespace recexport {

Constants::Constants(const Fields& plan, const std::vector<Stored>& weights, const Stored& literals)
    : is_copied(weights.size()), constant_fields_(plan["constants"].list()), table_fields_(plan["tables"].list()),
      weights_(weights), literals_(literals), values_(constant_fields_.size()), floats_(values_.size()),
      tables_(table_fields_.size()) {
  places.resize(values_.size());
}

const Stored& Constants::in_place(const Fields& index) {
  const std::size_t number = index.index(values_.size());
  if (values_[number].tensor.data) return values_[number];
  const Fields& fields = constant_fields_[number];
  if (fields.has("region")) return values_[number] = derived(fields["region"]);

  const int64_t offset = fields["offset"].number();
  if (fields.has("weight")) places[number] = {fields["weight"].index(weights_.size()), offset};
  const Stored& whole = places[number] ? weights_[places[number]->weight] : literals_;
  Tensor part = tensor_from(fields);
  fields.require(whole.tensor.data && offset + bytes_of(part) <= bytes_of(whole.tensor), "ends past its record");
  part.data = whole.as<char>() + offset;
  fields.require(reinterpret_cast<std::uintptr_t>(part.data) % element_size(part.dtype) == 0, "is not aligned");
  return values_[number] = {part, whole.owner};
}

// A region of one row, whose operands are all constants.
Stored Constants::derived(const Fields& fields) {
  fields.require(++depth_ <= 64, "is derived from itself");
  Scope scope{*this, 1, 0, {}};
  const Region region(fields, scope);
  Frame frame;
  frame.start(1, 0), region.run(frame);
  fields.require(frame.values[0].data, "gives no result");
  --depth_;
  return {frame.values[0], frame.release(frame.values[0].data)};
}

void Constants::mark_copied(std::size_t constant) {
  if (places[constant]) is_copied[places[constant]->weight] = true;
}

const Stored& Constants::to_copy(const Fields& index) {
  const Stored& value = in_place(index);
  mark_copied(index.index(values_.size()));
  return value;
}

Stored Constants::copy(const Fields& index) {
  const Tensor& source = to_copy(index).tensor;
  return copy_of(source, source.dtype);
}

const Stored& Constants::floats(const Fields& index) {
  const Stored& value = to_copy(index);
  const std::size_t number = index.index(values_.size());
  if (!places[number] && value.tensor.dtype == RECEXPORT_FLOAT32) return value;  // nobody writes to it
  if (!floats_[number].tensor.data) floats_[number] = copy_of(value.tensor, RECEXPORT_FLOAT32);
  return floats_[number];
}

std::shared_ptr<const Table> Constants::table_at(std::size_t number) {
  if (!tables_[number]) tables_[number] = std::make_shared<const Table>(table_fields_[number], *this);
  return tables_[number];
}

std::shared_ptr<const Table> Constants::table(const Fields& index) {
  auto found = table_at(index.index(tables_.size()));
  if (depth_ > 0) {
    for (const Shard& shard : found->shards) mark_copied(shard.constant);
  }
  return found;
}

std::vector<std::shared_ptr<const Table>> Constants::tables() {
  for (std::size_t number = 0; number < tables_.size(); ++number) table_at(number);
  return tables_;
}

}  // namespace recexport
