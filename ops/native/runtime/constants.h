// A plan's constants: weights, literals, tensors that are derived from those, and the tables.
#pragma once

#include <optional>

#include "table.h"

namespace recexport {

// Resolves a plan's constants for one set of weights, each when it is first asked for.
class Constants {
 public:
  Constants(const Fields& plan, const std::vector<Stored>& weights, const Stored& literals);

  // For a caller that reads it on every call, where it lies.
  const Stored& in_place(const Fields& index);
  // For a caller that packs or copies it. A write to the weight behind it then needs a new binding.
  const Stored& to_copy(const Fields& index);
  // A copy in its own type, for this caller alone.
  Stored copy(const Fields& index);
  // A copy in float32, shared by all who ask.
  const Stored& floats(const Fields& index);
  std::shared_ptr<const Table> table(const Fields& index);
  std::vector<std::shared_ptr<const Table>> tables();

  // The weight that a constant is a part of, and the byte at which it starts there.
  struct Place {
    std::size_t weight;
    int64_t offset;
  };
  std::vector<std::optional<Place>> places;
  std::vector<bool> is_copied;  // of each weight

 private:
  std::shared_ptr<const Table> table_at(std::size_t number);
  Stored derived(const Fields& region);
  void mark_copied(std::size_t constant);

  std::vector<Fields> constant_fields_, table_fields_;
  const std::vector<Stored>& weights_;
  const Stored& literals_;
  std::vector<Stored> values_, floats_;
  std::vector<std::shared_ptr<const Table>> tables_;
  int depth_ = 0;  // of the derivations that are under way
};

}  // namespace recexport
