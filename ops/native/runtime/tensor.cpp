#include "tensor.h"

#include <sys/mman.h>

namespace recexport {

Memory allocate(int64_t bytes) {
  Memory memory(std::aligned_alloc(64, round_up(std::max<int64_t>(bytes, 1), 64)));
  if (!memory) throw std::bad_alloc();
  expect_writes(memory.get(), bytes);
  return memory;
}

void expect_writes([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const auto start = std::uintptr_t(memory), first = (start + kPage - 1) / kPage * kPage;
  if (bytes >= int64_t(2 * kPage))
    madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

Stored stored_like(Tensor like) {
  Memory memory = allocate(bytes_of(like));
  like.data = std::memset(memory.get(), 0, bytes_of(like));
  return {like, std::move(memory)};
}

Stored copy_of(const Tensor& tensor, int dtype) {
  Tensor copy = tensor;
  copy.dtype = dtype;
  Memory memory = allocate(bytes_of(copy));
  copy.data = memory.get();
  convert(tensor.data, tensor.dtype, copy.data, dtype, elements(copy));
  return {copy, std::move(memory)};
}

std::string shape_text(const Tensor& tensor) {
  std::string sizes;
  for (int dim = 0; dim < tensor.rank; ++dim) sizes += text(dim ? ", " : "", tensor.shape[dim]);
  return "[" + sizes + "]";
}

Tensor tensor_from(const Fields& fields) {
  const std::vector<int64_t> shape = fields["shape"].numbers();
  fields.require(shape.size() <= RECEXPORT_MAX_RANK, "has too many dimensions");
  Tensor tensor{nullptr, dtype_from(fields["dtype"]), int(shape.size()), {}};
  int64_t bytes = element_size(tensor.dtype);
  for (int dim = 0; dim < tensor.rank; ++dim) {
    tensor.shape[dim] = shape[dim], bytes = times(bytes, std::max<int64_t>(shape[dim], 1));
  }
  return tensor;
}

void check_well_formed(const Tensor& tensor, std::string_view name) {
  if (tensor.dtype < 0 || tensor.dtype >= kDtypeCount) bad_input(name, " has the unknown type ", tensor.dtype);
  if (tensor.rank < 0 || tensor.rank > RECEXPORT_MAX_RANK) bad_input(name, " has ", tensor.rank, " dimensions");
  int64_t count = 1;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    const int64_t size = tensor.shape[dim];
    if (size < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) || count > kLargest) {
      bad_input(name, " has the impossible shape ", shape_text(tensor));
    }
  }
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (elements(tensor) && (!address || address & (element_size(tensor.dtype) - 1) & 7)) {
    bad_input(name, address ? " is not aligned to the size of its elements" : " has no data");
  }
}

}  // namespace recexport
