// Tensors, and the memory that holds them.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "dtypes.h"
#include "integers.h"

namespace recexport {

using Tensor = recexport_tensor;

// No tensor that a request makes us allocate has more elements. ops/checks.py has the same limit.
constexpr int64_t kMostElements = int64_t(1) << 30;

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<void, Free>;

// Aligned to a cache line, and never null.
Memory allocate(int64_t bytes);

// Asks for huge pages under large memory that is about to be written, whose page faults would cost more than that.
void expect_writes(void* memory, int64_t bytes);

// A tensor, with whatever keeps its memory alive.
struct Stored {
  Tensor tensor{};
  std::shared_ptr<void> owner;

  template <class T>
  T* as() const {
    return static_cast<T*>(tensor.data);
  }
};

// A zeroed tensor of this type and shape.
Stored stored_like(Tensor like);
// A copy, converted to `dtype`.
Stored copy_of(const Tensor& tensor, int dtype);

// The product of the sizes in [first_dim, end_dim).
inline int64_t size_of(const Tensor& tensor, int64_t first_dim, int64_t end_dim) {
  int64_t count = 1;
  for (int64_t dim = first_dim; dim < end_dim; ++dim) count *= tensor.shape[dim];
  return count;
}
inline int64_t elements(const Tensor& tensor) { return size_of(tensor, 0, tensor.rank); }
inline int64_t bytes_of(const Tensor& tensor) { return elements(tensor) * element_size(tensor.dtype); }
inline bool same_shape(const Tensor& a, const Tensor& b) {
  return a.rank == b.rank && std::equal(a.shape, a.shape + a.rank, b.shape);
}
inline Tensor vector_of(int dtype, int64_t count) { return {nullptr, dtype, 1, {count}}; }

std::string shape_text(const Tensor& tensor);
inline std::string type_text(const Tensor& tensor) { return dtype_name(tensor.dtype) + shape_text(tensor); }

// Refuses a shape that no request may make us allocate.
inline Tensor bounded(Tensor like) {
  int64_t count = 1;
  for (int dim = 0; dim < like.rank; ++dim) {
    const int64_t size = like.shape[dim];
    if (size < 0 || size > kMostElements || (count *= std::max<int64_t>(size, 1)) > kMostElements) {
      bad_input("a result would have shape ", shape_text(like), ", outside the limit of ", kMostElements, " elements");
    }
  }
  return like;
}

// The "dtype" and the "shape" of these fields, with no data.
Tensor tensor_from(const Fields& fields);
// Refuses a caller's tensor whose fields make no sense.
void check_well_formed(const Tensor& tensor, std::string_view name);

// Calls `use` with a typed pointer to an int32 or int64 tensor's elements.
template <class Use>
ALWAYS_INLINE void with_indices(const Tensor& tensor, Use use) {
  if (tensor.dtype == RECEXPORT_INT64) use(static_cast<const int64_t*>(tensor.data));
  else use(static_cast<const std::int32_t*>(tensor.data));
}

ALWAYS_INLINE int64_t index_at(const Tensor& tensor, int64_t position) {
  int64_t value;
  with_indices(tensor, [&](auto* values) { value = values[position]; });
  return value;
}

// A negative index counts from the end if it `wraps`.
ALWAYS_INLINE int64_t checked_index(int64_t index, int64_t size, bool wraps) {
  if (index >= size || index < -size * wraps) {
    bad_input("the batch does not fit the model's shapes or indices: index ", index, " is outside a dimension of ",
              size);
  }
  return index + (index < 0) * size;
}

// A single element is not worth a call of memcpy.
ALWAYS_INLINE void copy_bytes(char* to, const char* from, int64_t bytes) {
  if (bytes == 8) std::memcpy(to, from, 8);
  else if (bytes == 4) std::memcpy(to, from, 4);
  else std::memcpy(to, from, bytes);
}

// Memory that a thread keeps between calls. It is aligned to a cache line, and starts as zeros.
template <class T>
class Reusable {
 public:
  T* with_room_for(int64_t count) {
    const int64_t bytes = std::max<int64_t>(count, 1) * int64_t(sizeof(T));
    // One huge request should not be paid for in memory for ever.
    if (bytes > bytes_ || (bytes_ > kKept && bytes < bytes_ / 16)) {
      bytes_ = 0, memory_.reset();
      memory_ = allocate(bytes);
      std::memset(memory_.get(), 0, bytes_ = bytes);
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  static constexpr int64_t kKept = 64 << 20;
  Memory memory_;
  int64_t bytes_ = 0;
};

}  // namespace recexport
