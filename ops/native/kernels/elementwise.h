// A function of up to three broadcast views, in one of the compute types. Without one, a copy.
#pragma once

#include "operation.h"
#include "reader.h"

namespace recexport {
namespace {

class Elementwise : public Call {
 public:
  Elementwise(const Fields& fields, Scope& scope)
      : result_(fields, scope), copies_(fields["function"].word() == "copy") {
    if (!copies_) operation_ = Operation(fields), shortcuts_ = operation_.shortcuts(fields, result_.dtype);
    for (const Fields& each : fields["operands"].list()) operands_.emplace_back(each, scope, result_.rank());
    fields.require(operands_.size() == (copies_ ? 1 : operation_.arity), "has a wrong number of operands");
  }

  void run(Frame& frame) const override {
    const Tensor like = result_.like(frame);
    const int64_t count = elements(like);
    if (!count) return void(frame.define(result_.value, like));
    Reader readers[3];
    for (std::size_t at = 0; at < operands_.size(); ++at) readers[at].start(like, operands_[at].over(like, frame));
    if (copies_ && readers[0].dtype() == like.dtype) {
      if (const char* same = readers[0].in_place(count)) return frame.alias(result_.value, like, same);
    }
    char* const out = static_cast<char*>(frame.define(result_.value, like).data);
    if (copies_) readers[0].copy(out, like.dtype, count);
    else compute(operation_for(readers), readers, out, count);
  }

 private:
  static constexpr int64_t kPitch = 4096;

  const Operation& operation_for(const Reader* readers) const {
    for (const Operation& each : shortcuts_) {
      if (readers[0].dtype() == each.reads && readers[1].dtype() == each.reads) return each;
    }
    return operation_;
  }

  // A chunk at a time. Only one of whole vectors may be read or written where it lies.
  void compute(const Operation& operation, Reader* readers, char* out, int64_t count) const {
    static thread_local Reusable<char> memory;
    char *const chunks = memory.with_room_for(4 * kPitch), *const results = chunks + 3 * kPitch;
    const int64_t most = kPitch / std::max(element_size(operation.reads), element_size(operation.gives));
    const void* operands[3] = {};
    for (int64_t first = 0; first < count; first += most) {
      const int64_t some = std::min(most, count - first);
      const bool is_whole = some % kLanes == 0;
      for (std::size_t at = 0; at < operation.arity; ++at) {
        Reader& reader = readers[at];
        if (first && reader.is_uniform()) continue;
        operands[at] = is_whole && reader.dtype() == operation.reads ? reader.in_place(some) : nullptr;
        if (!operands[at])
          reader.copy(chunks + at * kPitch, operation.reads, some), operands[at] = chunks + at * kPitch;
      }
      char* const to = out + first * element_size(result_.dtype);
      const bool is_direct = is_whole && operation.gives == result_.dtype;
      operation.apply(is_direct ? to : results, operands, some);
      if (!is_direct) convert_quickly(results, operation.gives, to, result_.dtype, some);
    }
  }

  Result result_;
  bool copies_;
  Operation operation_;
  std::vector<Operation> shortcuts_;
  std::vector<Operand> operands_;
};

}  // namespace
}  // namespace recexport
