// Calls on whole tensors of any type: exact integers, and the steps that mix samples. They run between regions.
#pragma once

#include "frame.h"

namespace recexport {

// Null for a name that is none of these.
std::unique_ptr<Call> tensorwise_call(const std::string& name, const Fields& fields, Scope& scope);
std::unique_ptr<Call> elementwise_call(const Fields& fields, Scope& scope);
std::unique_ptr<Call> top_k_call(const Fields& fields, Scope& scope);

}  // namespace recexport
