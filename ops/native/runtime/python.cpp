// Reading Python's tensors through version 1 of DLPack. Asking for each field in Python costs as much as a small batch.
#include <dlfcn.h>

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
// DLPack's code for each recexport_dtype up to the complex ones, whose conjugate flag it would not show.
constexpr uint8_t kCodes[] = {2, 0, 0, 6, 2, 2, 4, 0, 0, 1, 1, 1, 1};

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

// The library is not linked to Python. A process that calls this has these functions of its stable ABI.
struct Python {
#define FUNCTION(NAME, RESULT, ...) \
  RESULT (*const NAME)(__VA_ARGS__) = reinterpret_cast<RESULT (*)(__VA_ARGS__)>(dlsym(RTLD_DEFAULT, #NAME));
  FUNCTION(PyTuple_Size, std::ptrdiff_t, void*)
  FUNCTION(PyTuple_GetItem, void*, void*, std::ptrdiff_t)
  FUNCTION(PyBytes_AsString, char*, void*)
  FUNCTION(PyBytes_Size, std::ptrdiff_t, void*)
  FUNCTION(PyObject_Type, void*, void*)
  FUNCTION(PyObject_CallFunctionObjArgs, void*, void*, ...)
  FUNCTION(Py_DecRef, void, void*)
  FUNCTION(PyErr_Clear, void, void)
  FUNCTION(PyEval_SaveThread, void*, void)
  FUNCTION(PyEval_RestoreThread, void, void*)
#undef FUNCTION

  // For an object that outlives the call anyway, and is only compared.
  void* borrowed(void* object) const { return Py_DecRef(object), object; }
};

bool read_tensor(const Python& python, const recexport_hosted_python& host, void* object, recexport_tensor& to) {
  DLTensor found;
  const auto& exchange = *static_cast<const DLPackExchangeAPI*>(host.exchange);
  return python.borrowed(python.PyObject_Type(object)) == host.tensor_type && exchange.major == 1 &&
         exchange.tensor_from_object && !exchange.tensor_from_object(object, &found) && describe(found, to);
}

bool read_input(const Python& python, const recexport_hosted_python& host, void* object, recexport_input& to) {
  to.keys = nullptr, to.key_count = to.holds_offsets = 0;
  if (python.borrowed(python.PyObject_Type(object)) == host.spelled_type) {
    if (void* keys = python.PyTuple_GetItem(object, 1); keys != host.none) {
      to.keys = reinterpret_cast<const char* const*>(python.PyBytes_AsString(keys));
      to.key_count = int32_t(python.PyBytes_Size(keys) / sizeof(char*));
    }
    to.holds_offsets = python.PyTuple_GetItem(object, 2) == host.yes, object = python.PyTuple_GetItem(object, 0);
  }
  if (!read_tensor(python, host, object, to.tensor)) return false;
  if (!recexport::is_floating(to.tensor.dtype)) return true;
  // The imaginary part of a conjugate holds its values negated.
  void* const is_negated = python.borrowed(python.PyObject_CallFunctionObjArgs(host.is_neg, object, nullptr));
  return is_negated && is_negated != host.yes;
}

}  // namespace

int recexport_hosted_run_objects(const recexport_hosted_python* host, void* inputs, void* outputs, int32_t threads) {
  static const Python python;
  if (!python.PyTuple_Size) return kHostedNotPlain;
  const int32_t input_count = int32_t(python.PyTuple_Size(inputs)),
                output_count = int32_t(python.PyTuple_Size(outputs));
  const recexport::Memory memory(
      std::malloc(sizeof host->call + input_count * sizeof(recexport_input) + output_count * sizeof(recexport_tensor)));
  if (!memory) return kHostedNotPlain;
  auto* const call = new (memory.get()) recexport_hosted_call(host->call);
  call->threads = threads, call->input_count = input_count, call->output_count = output_count;
  auto* const given = reinterpret_cast<recexport_input*>(call + 1);
  auto* const results = reinterpret_cast<recexport_tensor*>(given + input_count);
  bool is_plain = true;
  for (int at = 0; is_plain && at < input_count; ++at) {
    is_plain = read_input(python, *host, python.PyTuple_GetItem(inputs, at), given[at]);
  }
  for (int at = 0; is_plain && at < output_count; ++at) {
    is_plain = read_tensor(python, *host, python.PyTuple_GetItem(outputs, at), results[at]) && results[at].data;
  }
  if (!is_plain) return python.PyErr_Clear(), kHostedNotPlain;
  void* const thread = python.PyEval_SaveThread();
  const int status = recexport_hosted_run(call);
  python.PyEval_RestoreThread(thread);
  return status;
}
