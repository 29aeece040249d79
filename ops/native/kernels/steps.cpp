// The steps of regions, which CMakeLists.txt compiles once for each instruction set. Their names stay inside this file.

#include "distances.h"
#include "linear.h"
#include "lookup.h"
#include "pointwise.h"
#include "products.h"
#include "reductions.h"

namespace recexport {
namespace {

std::unique_ptr<Step> step_from(const Fields& fields, StepScope& scope) {
  const std::string& name = fields["step"].word();
  if (name == "map") return map_step(fields, scope);
  if (name == "pool") return std::make_unique<Pool>(fields, scope);
  if (name == "padded") return std::make_unique<Padded>(fields, scope);
  if (name == "rows") return std::make_unique<Rows>(fields, scope);
  if (name == "sequence") return std::make_unique<Sequence>(fields, scope);
  if (name == "lengths") return std::make_unique<Lengths>(fields, scope);
  if (name == "linear") return std::make_unique<Linear>(fields, scope);
  if (name == "matmul") return std::make_unique<Matmul>(fields, scope);
  if (name == "dot_pairs") return std::make_unique<DotPairs>(fields, scope);
  if (name == "gather_rows") return std::make_unique<GatherRows>(fields, scope);
  if (name == "pick") return std::make_unique<Pick>(fields, scope);
  if (name == "reduce") return std::make_unique<Reduce>(fields, scope);
  if (name == "distances") return std::make_unique<Distances>(fields, scope);
  if (name == "softmax") return std::make_unique<Softmax>(fields, scope);
  if (name == "layer_norm") return std::make_unique<LayerNorm>(fields, scope);
  if (name == "largest") return std::make_unique<Largest>(fields, scope);
  fields.refuse("is the unknown step " + name);
}

}  // namespace

std::unique_ptr<Call> RECEXPORT_CALLS(const std::string& name, const Fields& fields, Scope& scope);
extern const Kernels RECEXPORT_KERNELS;
const Kernels RECEXPORT_KERNELS{RECEXPORT_ISA, step_from, RECEXPORT_CALLS};

}  // namespace recexport
