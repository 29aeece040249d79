// Tensors as tests/support/wire.py writes them: each is a recexport_tensor, and then its elements.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "recexport.h"

// Nothing, for a tensor that no memory could hold.
inline std::optional<size_t> bytes_in(const recexport_tensor& tensor) {
  constexpr size_t sizes[] = {4, 8, 4, 1, 8, 2, 2, 2, 1, 1};
  if (tensor.dtype < 0 || tensor.dtype > RECEXPORT_UINT8 || tensor.rank < 0 || tensor.rank > RECEXPORT_MAX_RANK) {
    return {};
  }
  size_t bytes = sizes[tensor.dtype];
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.shape[dim] < 0 || __builtin_mul_overflow(bytes, tensor.shape[dim], &bytes)) return {};
  }
  return bytes;
}

// Each input has an allocation of its own, so that a sanitizer sees a read past its end.
struct Request {
  std::vector<recexport_input> inputs;
  std::vector<std::vector<char>> memory;

  explicit Request(std::string_view wire) {
    for (recexport_input input{}; wire.size() >= sizeof input.tensor;) {
      std::memcpy(&input.tensor, wire.data(), sizeof input.tensor), wire.remove_prefix(sizeof input.tensor);
      const auto bytes = bytes_in(input.tensor);
      if (!bytes || *bytes > wire.size()) return;
      input.tensor.data = memory.emplace_back(wire.begin(), wire.begin() + *bytes).data();
      inputs.push_back(input), wire.remove_prefix(*bytes);
    }
  }

  // Appends the outputs to `answer`.
  recexport_status run(const recexport_model* model, int threads, std::string& answer) const {
    std::vector<recexport_tensor> outputs(recexport_output_count(model));
    const auto status = recexport_run(model, inputs.data(), inputs.size(), outputs.data(), outputs.size(), threads);
    for (size_t at = 0; status == RECEXPORT_OK && at < outputs.size(); ++at) {
      const char* data = static_cast<char*>(outputs[at].data);
      recexport_tensor described = outputs[at];
      described.data = nullptr;
      answer.append(reinterpret_cast<char*>(&described), sizeof described).append(data, bytes_in(described).value());
      recexport_free(outputs[at].data);
    }
    return status;
  }
};
