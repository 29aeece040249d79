#include "calls.h"

#include "step.h"

// The calls that are built once, each with a DEFINE_CALL beside its struct. Those that are built for each instruction
// set are in kernels/calls.cpp.
#define EACH_CALL(CALL)    \
  CALL(arange)             \
  CALL(branch)             \
  CALL(check)              \
  CALL(check_batch)        \
  CALL(compact)            \
  CALL(concat)             \
  CALL(constant)           \
  CALL(convert)            \
  CALL(distinct_samples)   \
  CALL(gather)             \
  CALL(loop)               \
  CALL(mark)               \
  CALL(pad)                \
  CALL(region)             \
  CALL(reinterpret)        \
  CALL(require)            \
  CALL(row_order)          \
  CALL(runs)               \
  CALL(scalar)             \
  CALL(scatter)            \
  CALL(search_sorted)      \
  CALL(take_rows)          \
  CALL(top_k)              \
  CALL(unpad)

namespace recexport {

#define DECLARE(name) std::unique_ptr<Call> read_##name(const Fields& fields, Scope& scope);
EACH_CALL(DECLARE)

std::unique_ptr<Call> call_from(const Fields& fields, Scope& scope) {
  const std::string& given = fields["call"].word();
  if (auto call = kernels().call_from(given, fields, scope)) return call;
#define READ(name) \
  if (given == #name) return read_##name(fields, scope);
  EACH_CALL(READ)
  fields.refuse("is the unknown call " + given);
}

}  // namespace recexport
