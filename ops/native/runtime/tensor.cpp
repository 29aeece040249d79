#include "tensor.h"

#include <sys/mman.h>

#include <cmath>
#include <limits>

namespace recexport {
namespace {

const std::initializer_list<std::string_view> kNames = {"float32", "int64",    "int32", "bool", "float64",
                                                        "float16", "bfloat16", "int16", "int8", "uint8"};

// The element types that C++ lacks. Any byte is a valid Boolean.
struct Half {
  std::uint16_t bits;
  explicit Half(float value) : bits(to_half(value)) {}
  float value() const { return from_half(bits); }
};

struct BFloat {
  std::uint16_t bits;
  explicit BFloat(float value) {
    const auto word = read<std::uint32_t>(&value);
    bits = std::isnan(value) ? 0x7fc0 : std::uint16_t((word + 0x7fff + (word >> 16 & 1)) >> 16);
  }
  float value() const {
    const std::uint32_t word = std::uint32_t(bits) << 16;
    return read<float>(&word);
  }
};

struct Boolean {
  std::uint8_t byte;
  explicit Boolean(float value) : byte(value != 0) {}
  int value() const { return byte != 0; }
};

template <class To, class From>
To converted(From from) {
  if constexpr (std::is_class_v<From>) {
    return converted<To>(from.value());
  } else if constexpr (std::is_class_v<To>) {
    return To(float(from));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Wide = std::conditional_t<sizeof(To) == 8, int64_t, std::int32_t>;
    constexpr Wide least = std::numeric_limits<Wide>::min();
    return To(std::abs(from) < -From(least) ? Wide(from) : least);
  } else {
    return To(from);
  }
}

template <class Use>
void with_type(int dtype, Use use) {
  switch (dtype) {
    case RECEXPORT_FLOAT32: return use(static_cast<float*>(nullptr));
    case RECEXPORT_INT64: return use(static_cast<int64_t*>(nullptr));
    case RECEXPORT_INT32: return use(static_cast<std::int32_t*>(nullptr));
    case RECEXPORT_BOOL: return use(static_cast<Boolean*>(nullptr));
    case RECEXPORT_FLOAT64: return use(static_cast<double*>(nullptr));
    case RECEXPORT_FLOAT16: return use(static_cast<Half*>(nullptr));
    case RECEXPORT_BFLOAT16: return use(static_cast<BFloat*>(nullptr));
    case RECEXPORT_INT16: return use(static_cast<std::int16_t*>(nullptr));
    case RECEXPORT_INT8: return use(static_cast<std::int8_t*>(nullptr));
    case RECEXPORT_UINT8: return use(static_cast<std::uint8_t*>(nullptr));
  }
}

}  // namespace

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

const char* dtype_name(int dtype) { return kNames.begin()[dtype].data(); }
int dtype_from(const Fields& name) { return name.choice(kNames); }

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
  if (tensor.dtype < 0 || tensor.dtype >= int(kNames.size())) bad_input(name, " has the unknown type ", tensor.dtype);
  if (tensor.rank < 0 || tensor.rank > RECEXPORT_MAX_RANK) bad_input(name, " has ", tensor.rank, " dimensions");
  int64_t count = 1;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    const int64_t size = tensor.shape[dim];
    if (size < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) || count > kLargest) {
      bad_input(name, " has the impossible shape ", shape_text(tensor));
    }
  }
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (elements(tensor) && (!address || address & (element_size(tensor.dtype) - 1))) {
    bad_input(name, address ? " is not aligned to the size of its elements" : " has no data");
  }
}

std::uint16_t to_half(float value) {
  const int sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::abs(value);
  if (!(size < 65520.f)) return sign | (std::isnan(size) ? 0x7e00 : 0x7c00);
  // Counted in steps of its own precision. One that rounds up to 2048 carries into the exponent.
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent))));
}

float from_half(std::uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = std::ldexp(float(fraction + (exponent ? 1024 : 0)), std::max(exponent, 1) - 25);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bits & 0x8000 ? -size : size;
}

void convert(const void* from, int from_dtype, void* to, int to_dtype, int64_t count) {
  if (count == 0) return;
  if (from_dtype == to_dtype) return void(std::memmove(to, from, count * element_size(to_dtype)));
  with_type(from_dtype, [&](auto* source_type) {
    with_type(to_dtype, [&](auto* target_type) {
      using To = std::remove_pointer_t<decltype(target_type)>;
      const auto* source = static_cast<const std::remove_pointer_t<decltype(source_type)>*>(from);
      for (int64_t i = 0; i < count; ++i) static_cast<To*>(to)[i] = converted<To>(source[i]);
    });
  });
}

}  // namespace recexport
