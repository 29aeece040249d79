// One version of a model in Triton, which all of its instances share.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "recexport.h"
#include "triton.h"

namespace triton {

struct Failure : std::runtime_error {
  ErrorCode code;

  Failure(ErrorCode code, const std::string& message) : std::runtime_error(message), code(code) {}
};

inline void check(Error* error) {
  const std::unique_ptr<Error, void (*)(Error*)> owned(error, TRITONSERVER_ErrorDelete);
  if (error) throw Failure(kInternal, TRITONSERVER_ErrorMessage(error));
}

// No exception may reach the server.
template <class Work>
Error* error_of(Work work) noexcept {
  try {
    return work(), nullptr;
  } catch (const Failure& failure) {
    return TRITONSERVER_ErrorNew(failure.code, failure.what());
  } catch (const std::exception& error) {
    return TRITONSERVER_ErrorNew(kInternal, error.what());
  }
}

struct Served {
  std::unique_ptr<recexport_model, void (*)(recexport_model*)> model{nullptr, recexport_close};
  std::vector<int> input_ranks;
  int threads = 0;

  // Refuses a file that is damaged, or that does not fit the config. Triton then keeps the version that it has.
  explicit Served(Model* of);
};

}  // namespace triton
