// The calls on whole tensors that use vectors. CMakeLists.txt compiles this once for each instruction set.

#include "attention.h"
#include "elementwise.h"
#include "folds.h"
#include "products.h"
#include "random.h"
#include "recurrent.h"
#include "retrieval.h"

namespace recexport {

std::unique_ptr<Call> RECEXPORT_CALLS(const std::string& name, const Fields& fields, Scope& scope) {
  if (name == "elementwise") return std::make_unique<Elementwise>(fields, scope);
  if (name == "fold") return std::make_unique<Fold>(fields, scope);
  if (name == "matmul") return std::make_unique<WholeMatmul>(fields, scope);
  if (name == "attention") return std::make_unique<Attention>(fields, scope);
  if (name == "reach") return std::make_unique<Reach>(fields, scope);
  if (name == "random") return std::make_unique<Random>(fields, scope);
  if (name == "recurrent") return std::make_unique<Recurrent>(fields, scope);
  if (name == "retrieval") return std::make_unique<Retrieval>(fields, scope);
  return nullptr;
}

}  // namespace recexport
