// Values that an update must not bring.
#pragma once

#include "model.h"

namespace recexport {

// Refuses a NaN or an infinity that weight `number` did not have in that place at `first`, and an unsorted map.
void check_values(const Binding& binding, std::size_t number, const std::string& name, const Tensor& given,
                  const Tensor& first);

// Whether these values of weight `number` hold a NaN or an infinity, and so matter as a later check's `first`.
bool has_non_finite(const Binding& binding, std::size_t number, const Tensor& values);

}  // namespace recexport
