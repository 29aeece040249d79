// Values that an update must not bring. plugin/runtime/values.py has the same rules.
#pragma once

#include "model.h"

namespace recexport {

// Refuses a NaN or an infinity that weight `number` did not have in that place at `first`, and an unsorted map.
void check_values(const Binding& binding, std::size_t number, const std::string& name, const Tensor& given,
                  const Tensor& first);

}  // namespace recexport
