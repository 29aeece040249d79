// What the kernels share. Each is a C shim: Inductor's code calls it with contiguous tensors, and owns its result.
#pragma once

#include <omp.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>

#include <stdexcept>

#include "vector.h"

#define SHIM extern "C" __attribute__((visibility("hidden"))) AOTITorchError

namespace recexport {

template <class T>
T* data_of(AtenTensorHandle tensor) {
  void* data;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, &data));
  return static_cast<T*>(data);
}

inline int64_t size_of(AtenTensorHandle tensor, int64_t dim) {
  int64_t size;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_size(tensor, dim, &size));
  return size;
}

template <int Rank>
float* new_floats(const int64_t (&sizes)[Rank], AtenTensorHandle* tensor) {
  int64_t strides[Rank];
  for (int64_t dim = Rank - 1, step = 1; dim >= 0; step *= sizes[dim--]) strides[dim] = step;
  const int32_t dtype = aoti_torch_dtype_float32(), device = aoti_torch_device_type_cpu();
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(Rank, sizes, strides, dtype, device, 0, tensor));
  return data_of<float>(*tensor);
}

// Calls `work(task)` for each task, on all threads if that is `worthwhile`. It must not throw.
template <class Work>
void for_each_task(int64_t tasks, bool worthwhile, const Work& work) {
  if (!worthwhile || tasks < 2) {
    for (int64_t task = 0; task < tasks; ++task) work(task);
    return;
  }
#pragma omp parallel for schedule(static)
  for (int64_t task = 0; task < tasks; ++task) work(task);
}

}  // namespace recexport
