// The rules for an update of weights and rows. They hold for C, for Predictor, and for programs on every route.
#pragma once

#include "model.h"

namespace recexport {

// New values for some of a table's rows.
struct NewRows {
  const Table& table;
  Tensor values;
  std::vector<int64_t> numbers;
};

// The changes of one update, once they have passed every check.
struct Update {
  // For each weight, its new value in its own type, if it has one. Without an owner, it is still the caller's memory.
  std::vector<std::optional<Stored>> weights;
  std::vector<NewRows> rows;

  // `names` are those of the binding's weights, and `first` their values before any update. Only those that are
  // replaced are read. `state_dict` is the schema's, which plugin/runtime/changes.py describes.
  Update(const Binding& binding, const std::vector<std::string>& names, const std::vector<Stored>& first,
         const std::optional<Fields>& state_dict, const recexport_change* changes, std::size_t count);
};

std::size_t weight_named(const std::vector<std::string>& names, const char* name);

}  // namespace recexport
