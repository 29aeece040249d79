// The calls on whole tensors that need no vectors. A function that takes a name gives null for an unknown one.
#pragma once

#include "frame.h"

namespace recexport {

std::unique_ptr<Call> tensorwise_call(const std::string& name, const Fields& fields, Scope& scope);
std::unique_ptr<Call> indexing_call(const std::string& name, const Fields& fields, Scope& scope);
std::unique_ptr<Call> jagged_call(const std::string& name, const Fields& fields, Scope& scope);
std::unique_ptr<Call> top_k_call(const Fields& fields, Scope& scope);

}  // namespace recexport
