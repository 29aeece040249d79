#include "step.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace recexport {

Buffer::Buffer(const Fields& fields, Scope& scope)
    : space(Space(fields["space"].choice({"scratch", "input", "output", "constant"}))) {
  if (space == scratch) {
    place = fields["place"].number(0, kMostElements), size = fields["size"].number(1, kMostElements);
  } else if (space == constant) {
    values = scope.constants.floats(fields["constant"]), size = elements(values.tensor), is_shared = true;
  } else {
    value = scope.value(fields["value"]), like = tensor_from(fields), size = elements(like);
    fields.require(size > 0 && size <= kMostElements, "is empty, or too large");
    if (fields.has("dim")) {
      dim = fields["dim"].index(like.rank), inner = fields["inner"].number(1);
      fields.require(like.shape[dim] % inner == 0, "does not divide into its rows");
    } else {
      dim = -1, is_shared = space == input;
    }
  }
}

Loops loops_from(const Fields& shape) {
  const Loops loops = shape.numbers(1);
  shape.require(!loops.empty() && loops.size() <= kMostLoops, "has no loops, or too many");
  int64_t count = 1;
  for (int64_t size : loops) count = times(count, size);
  shape.require(count <= kMostElements, "is too large");
  return loops;
}

View::View(const Fields& fields, const StepScope& scope, Access access, const Loops& loops,
           std::initializer_list<Extent> extents)
    : place(fields["buffer"].index(scope.buffers.size())), offset(fields["offset"].number()),
      strides(fields["strides"].numbers()) {
  const Buffer& buffer = scope.buffers[place];
  row_stride = buffer.pitch();
  fields.require(strides.size() == loops.size() && times(loops[0], strides[0]) == row_stride, "does not fit its loops");
  int64_t last = offset;
  for (std::size_t dim = 0; dim < loops.size(); ++dim) last += times(loops[dim] - 1, strides[dim]);
  for (const Extent& extent : extents) last += times(extent.size - 1, extent.stride);
  fields.require(last < buffer.size, "ends past its buffer");
  const bool is_writable = buffer.space == Buffer::scratch || buffer.space == Buffer::output;
  fields.require(access == Access::read || is_writable, "writes to what is only to be read");

  if (buffer.space == Buffer::scratch) space = scratch, place = buffer.place;
  else if (buffer.space == Buffer::constant) space = constant, values = buffer.values.as<float>() + offset;
  else space = call;
}

extern const Kernels plain_kernels, avx2_kernels, avx512_kernels;

static const Kernels& chosen_kernels() {
#if defined(__x86_64__)
  const char* const variable = std::getenv("RECEXPORT_ISA");
  const std::string_view most = variable ? variable : "";
  unsigned a, b, features = 0, d;
  __get_cpuid(1, &a, &b, &features, &d);
  if (most != "plain" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && features & bit_F16C) {
    const bool is_wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
    return is_wide && most != "avx2" ? avx512_kernels : avx2_kernels;
  }
#endif
  return plain_kernels;
}

const Kernels& kernels() {
  static const Kernels& chosen = chosen_kernels();
  return chosen;
}

}  // namespace recexport
