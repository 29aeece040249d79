#include "function.h"

#include "calls.h"
#include "checks.h"
#include "distinct.h"
#include "region.h"

namespace recexport {
namespace {

// A constant as a value, such as a result that does not depend on the request.
struct Constant : Call {
  Stored values;
  int64_t value;

  Constant(const Fields& fields, Scope& scope) : value(scope.value(fields["value"])) {
    const Fields index = fields["constant"];
    values = fields.has("is_table") ? scope.constants.in_place(index) : scope.constants.copy(index);
  }

  void run(Frame& frame) const override { frame.alias(value, values.tensor, values.tensor.data); }
};

// A value in another type.
struct Convert : Call {
  int64_t source, value;
  int dtype;

  Convert(const Fields& fields, Scope& scope)
      : source(scope.value(fields["source"])), value(scope.value(fields["value"])), dtype(dtype_from(fields["dtype"])) {
  }

  void run(Frame& frame) const override {
    const Tensor& from = frame.at(source);
    Tensor like = from;
    like.dtype = dtype;
    convert(from.data, from.dtype, frame.define(value, like).data, dtype, elements(from));
  }
};

// One of two lists of calls, which define the same results.
struct Branch : Call {
  Expression holds;
  Calls then, otherwise;

  Branch(const Fields& fields, Scope& scope) : holds(fields["holds"], scope) {
    fields.require(++scope.depth <= 32, "is nested too deeply");
    then = Calls(fields["then"], scope), otherwise = Calls(fields["otherwise"], scope);
    --scope.depth;
  }

  void run(Frame& frame) const override { (holds(frame) ? then : otherwise).run(frame); }
};

}  // namespace

DEFINE_CALL(region, Region)
DEFINE_CALL(check, Check)
DEFINE_CALL(branch, Branch)
DEFINE_CALL(constant, Constant)
DEFINE_CALL(convert, Convert)
DEFINE_CALL(distinct_samples, DistinctSamples)

constexpr std::size_t kNever = SIZE_MAX;

Calls::Calls(const Fields& list, Scope& scope) : is_branch_(scope.depth > 0) {
  for (const Fields& each : list.list()) {
    if (!is_branch_) scope.call = entries_.size();
    const std::size_t first = scope.timers;
    auto call = call_from(each, scope);
    entries_.push_back({std::move(call), scope.timers == first ? scope.timers++ : kNever, {}});
  }
}

void Calls::find_lifetimes(const Scope& scope) {
  for (std::size_t value = scope.input_count; value < scope.value_count; ++value) {
    if (const std::size_t last = scope.last_calls[value]; last < entries_.size()) entries_[last].dead.push_back(value);
  }
}

void Calls::run(Frame& frame) const {
  for (const Entry& entry : entries_) {
    const bool is_timed = frame.seconds && entry.timer != kNever;
    const double start = is_timed ? now() : 0;
    entry.call->run(frame), frame.forget(entry.dead);
    if (is_timed) frame.seconds[entry.timer] += now() - start;
  }
}

void Calls::run_checks(Frame& frame) const {
  for (const Entry& entry : entries_) {
    if (typeid(*entry.call) != typeid(Check)) return;
    entry.call->run(frame);
  }
}

Function::Function(const Fields& fields, Constants& constants)
    : value_count_(fields["values"].number(0, 1 << 16)), input_count_(fields["inputs"].number(0, value_count_)) {
  Scope scope{constants, value_count_, input_count_, {}, kNever};
  for (const Fields& each : fields["batches"].list()) scope.batches.push_back(std::make_shared<Batch>(each, scope));
  batch_count_ = scope.batches.size();
  for (const Fields& each : fields["outputs"].list()) outputs_.push_back(scope.value(each["value"]));
  calls_ = Calls(fields["calls"], scope), calls_.find_lifetimes(scope), timer_count_ = scope.timers;
  for (int64_t output : outputs_) origins_.push_back(scope.origin_of(output));
}

void Function::run(Frame& frame, Tensor* outputs, const std::function<void()>& confirm) const {
  for (std::size_t at = 0; at < outputs_.size(); ++at) {
    if (!outputs[at].data) continue;
    check_well_formed(outputs[at], "an output");
    frame.destinations[origins_[at]] = outputs[at];
    // Smaller memory comes from malloc's heap, and is mapped already.
    if (bytes_of(outputs[at]) >= 32 << 20) expect_writes(outputs[at].data, bytes_of(outputs[at]));
  }
  frame.keep_temporaries(), calls_.run(frame);

  // Nothing is handed over until nothing more can fail.
  std::vector<Memory> results;
  for (std::size_t at = 0; at < outputs_.size(); ++at) {
    const Tensor &value = frame.at(outputs_[at]), &given = outputs[at];
    void* to = given.data;
    if (!to) {
      Memory own = frame.release(value.data);
      to = results.emplace_back(own ? std::move(own) : allocate(bytes_of(value))).get();
    } else if (given.dtype != value.dtype || !same_shape(given, value)) {
      bad_input("output ", at, " is ", type_text(value), ", but the memory for it is ", type_text(given));
    }
    if (to != value.data) convert(value.data, value.dtype, to, value.dtype, elements(value));
  }
  confirm();
  for (std::size_t at = 0, next = 0; at < outputs_.size(); ++at) {
    if (!outputs[at].data) outputs[at] = frame.values[outputs_[at]], outputs[at].data = results[next++].release();
  }
}

}  // namespace recexport
