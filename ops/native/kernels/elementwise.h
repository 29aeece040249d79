// A function of up to three broadcast views, in one of the compute types. Without one, a copy.
#pragma once

#include <array>

#include "operation.h"
#include "strided.h"

namespace recexport {
namespace {

class Elementwise : public Call {
 public:
  Elementwise(const Fields& fields, Scope& scope)
      : result_(fields, scope), copies_(fields["function"].word() == "copy") {
    if (!copies_) operation_ = Operation(fields);
    for (const Fields& each : fields["operands"].list()) operands_.emplace_back(each, scope, result_.rank());
    fields.require(operands_.size() == (copies_ ? 1 : operation_.arity), "has a wrong number of operands");
  }

  void run(Frame& frame) const override {
    const Tensor like = result_.like(frame);
    if (!elements(like)) return void(frame.define(result_.value, like));
    Strided views[3];
    const int count = int(operands_.size());
    for (int at = 0; at < count; ++at) views[at] = operands_[at].over(like, frame);
    const Tensor loops = merged(like, views, count);
    const int inner = loops.rank - 1;
    const int64_t size = element_size(like.dtype), length = loops.shape[inner];
    if (copies_ && views[0].dtype == like.dtype && !inner && (length == 1 || views[0].strides[0] == size)) {
      return frame.alias(result_.value, like, views[0].data);
    }
    char* out = static_cast<char*>(frame.define(result_.value, like).data);
    if (copies_) {
      return for_each_run(loops, views, 1, [&](int64_t first) {
        read_run(views[0].data, views[0].strides[inner], views[0].dtype, out + first * size, like.dtype, length);
      });
    }
    // Short runs are collected until they fill a chunk.
    static thread_local Reusable<int64_t> memory;
    char* const chunks = reinterpret_cast<char*>(memory.with_room_for(4 * kChunk));
    const int dtype = operation_.reads;
    const void* const operands[] = {chunks, chunks + kPitch, chunks + 2 * kPitch};
    int64_t held = 0;
    const auto flush = [&] {
      operation_.apply(chunks + 3 * kPitch, operands, held);
      convert_quickly(chunks + 3 * kPitch, operation_.gives, out, like.dtype, held);
      out += held * size, held = 0;
    };
    for_each_run(loops, views, count, [&](int64_t) {
      for (int64_t first = 0, some; first < length; first += some) {
        some = std::min(kChunk - held, length - first);
        for (int at = 0; at < count; ++at) {
          const int64_t stride = views[at].strides[inner];
          char* const to = chunks + at * kPitch + held * element_size(dtype);
          read_run(views[at].data + first * stride, stride, views[at].dtype, to, dtype, some);
        }
        if ((held += some) == kChunk) flush();
      }
    });
    if (held) flush();
  }

 private:
  static constexpr int64_t kChunk = 512, kPitch = kChunk * 8;

  template <class T>
  static void collect(const char* from, int64_t stride, char* to, int64_t count) {
    if (!stride) return void(std::fill_n(reinterpret_cast<T*>(to), count, read<T>(from)));
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * sizeof(T), from + i * stride, sizeof(T));
  }

  // Strided elements, in another type.
  static void read_run(const char* from, int64_t stride, int from_dtype, char* to, int to_dtype, int64_t count) {
    const int64_t size = element_size(from_dtype);
    if (stride == size) return convert_quickly(from, from_dtype, to, to_dtype, count);
    if (from_dtype == to_dtype) {
      if (size == 16) return collect<std::array<int64_t, 2>>(from, stride, to, count);
      if (size == 8) return collect<int64_t>(from, stride, to, count);
      if (size == 4) return collect<std::int32_t>(from, stride, to, count);
      return size == 2 ? collect<std::int16_t>(from, stride, to, count) : collect<char>(from, stride, to, count);
    }
    alignas(8) char collected[2 * kPitch];
    if (!stride) {
      convert(from, from_dtype, collected, to_dtype, 1);
      return read_run(collected, 0, to_dtype, to, to_dtype, count);
    }
    for (int64_t first = 0; first < count; first += kChunk) {
      const int64_t some = std::min(kChunk, count - first);
      read_run(from + first * stride, stride, from_dtype, collected, from_dtype, some);
      convert_quickly(collected, from_dtype, to + first * element_size(to_dtype), to_dtype, some);
    }
  }

  Result result_;
  bool copies_;
  Operation operation_;
  std::vector<Operand> operands_;
};

}  // namespace
}  // namespace recexport
