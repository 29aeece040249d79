// Reading a host's tensors through version 1 of DLPack, which costs a tenth of asking for each field in Python.
#include "hosted.h"
#include "tensor.h"

namespace {

struct DLTensor {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct DLPackExchangeAPI {
  uint32_t major, minor;
  const void *previous, *allocate, *managed_from_object, *managed_to_object;
  int (*tensor_from_object)(void* object, DLTensor* tensor);
};

constexpr int kCpu = 1;
// DLPack's code for each recexport_dtype.
constexpr uint8_t kCodes[] = {2, 0, 0, 6, 2, 2, 4, 0, 0, 1};

bool describe(const DLTensor& from, recexport_tensor& to) {
  if (from.device_type != kCpu || from.rank > RECEXPORT_MAX_RANK || from.lanes != 1) return false;
  to = {static_cast<char*>(from.data) + from.byte_offset, 0, from.rank, {}};
  while (kCodes[to.dtype] != from.code || 8 * recexport::element_size(to.dtype) != from.bits) {
    if (++to.dtype == sizeof kCodes) return false;
  }
  for (int64_t dim = from.rank - 1, stride = 1; dim >= 0; stride *= from.shape[dim--]) {
    to.shape[dim] = from.shape[dim];
    if (from.strides && from.shape[dim] > 1 && from.strides[dim] != stride) return false;
  }
  return true;
}

}  // namespace

int recexport_hosted_describe(const void* exchange, void* const* tensors, size_t count, recexport_input* inputs) {
  const auto& api = *static_cast<const DLPackExchangeAPI*>(exchange);
  if (api.major != 1 || !api.tensor_from_object) return false;
  for (size_t at = 0; at < count; ++at) {
    DLTensor found;
    if (api.tensor_from_object(tensors[at], &found) || !describe(found, inputs[at].tensor)) return false;
  }
  return true;
}
