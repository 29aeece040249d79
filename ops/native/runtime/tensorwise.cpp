// The simplest calls on whole tensors.
#include "calls.h"
#include "strided.h"

namespace recexport {
namespace {

// start, start + step, and so on, in int64. With no dimensions, it is a size as a value.
struct Arange : Call {
  Result result;
  Expression start, step;

  Arange(const Fields& fields, Scope& scope)
      : result(fields, scope), start(fields["start"], scope), step(fields["step"], scope) {
    fields.require(result.dtype == RECEXPORT_INT64, "is not of int64");
  }

  void run(Frame& frame) const override {
    const std::uint64_t first = start(frame), distance = step(frame);
    const Tensor& out = frame.define(result.value, result.like(frame));
    for (int64_t at = 0, count = elements(out); at < count; ++at)
      static_cast<std::uint64_t*>(out.data)[at] = first + at * distance;
  }
};

struct Concat : Call {
  int64_t value, dim;
  std::vector<int64_t> parts;

  Concat(const Fields& fields, Scope& scope)
      : value(scope.value(fields["value"])), dim(fields["dim"].index(RECEXPORT_MAX_RANK)) {
    for (const Fields& each : fields["parts"].list()) parts.push_back(scope.value(each));
    fields.require(!parts.empty(), "has no parts");
  }

  void run(Frame& frame) const override {
    Tensor like = frame.at(parts[0]);
    int64_t total = 0;
    for (int64_t number : parts) {
      const Tensor& part = frame.at(number);
      like.shape[dim] = part.shape[dim];
      if (dim >= like.rank || part.dtype != like.dtype || !same_shape(part, like)) {
        bad_shapes("it joins ", type_text(part), " to ", type_text(like));
      }
      total = std::min(total + part.shape[dim], kLargest);
    }
    like.shape[dim] = total;
    char* to = static_cast<char*>(frame.define(value, bounded(like)).data);
    if (!elements(like)) return;
    const int64_t outer = size_of(like, 0, dim), pitch = bytes_of(like) / outer;
    for (int64_t number : parts) {
      const Tensor& part = frame.at(number);
      const int64_t bytes = bytes_of(part) / outer;
      for (int64_t row = 0; bytes && row < outer; ++row)
        copy_bytes(to + row * pitch, static_cast<char*>(part.data) + row * bytes, bytes);
      to += bytes;
    }
  }
};

// The bytes of a value, in another shape or type.
struct Reinterpret : Call {
  Result result;
  int64_t source;

  Reinterpret(const Fields& fields, Scope& scope) : result(fields, scope), source(scope.value(fields["source"])) {
    // A branch's other side may define the value in another way.
    if (!scope.depth) scope.origins[result.value] = scope.origin_of(source);
  }

  void run(Frame& frame) const override {
    const Tensor &from = frame.at(source), like = result.like(frame);
    if (bytes_of(from) != bytes_of(like)) bad_shapes("it views ", type_text(from), " as ", type_text(like));
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(from.data) % element_size(like.dtype) == 0;
    if (is_aligned && elements(like)) frame.alias(result.value, like, from.data);
    else convert(from.data, from.dtype, frame.define(result.value, like).data, from.dtype, elements(from));
  }
};

// Refuses a request unless a Boolean value is true throughout.
struct Require : Call {
  int64_t source;
  std::string message;

  Require(const Fields& fields, Scope& scope)
      : source(scope.value(fields["source"])), message(fields["message"].word()) {}

  void run(Frame& frame) const override {
    const Tensor& holds = frame.at(source);
    if (holds.dtype != RECEXPORT_BOOL) damaged("the plan requires ", type_text(holds));
    if (elements(holds) && std::memchr(holds.data, 0, elements(holds))) bad_input(message);
  }
};

}  // namespace

DEFINE_CALL(require, Require)
DEFINE_CALL(arange, Arange)
DEFINE_CALL(concat, Concat)
DEFINE_CALL(reinterpret, Reinterpret)

}  // namespace recexport
