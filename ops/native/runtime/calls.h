// Reading a plan's calls by name. plugin/backends/native/plan/calls.py has a commented record for each.
#pragma once

#include "frame.h"

namespace recexport {

std::unique_ptr<Call> call_from(const Fields& fields, Scope& scope);

// Makes `Type`, which is constructed from the fields and the scope, the call of this name in the list of calls.cpp.
#define DEFINE_CALL(name, Type)                                           \
  std::unique_ptr<Call> read_##name(const Fields& fields, Scope& scope) { \
    return std::make_unique<Type>(fields, scope);                         \
  }

}  // namespace recexport
