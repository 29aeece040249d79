#include "function.h"

#include "checks.h"
#include "distinct.h"
#include "region.h"
#include "tensorwise.h"

namespace recexport {
namespace {

// A constant as a value, such as a result that does not depend on the request.
struct Constant : Call {
  Stored values;
  int64_t value;

  Constant(const Fields& fields, Scope& scope) : value(scope.value(fields["value"])) {
    const Tensor& source = scope.constants.to_copy(fields["constant"]).tensor;
    values = copy_of(source, source.dtype);
  }

  void run(Frame& frame) const override {
    const Tensor& out = frame.define(value, values.tensor);
    convert(values.tensor.data, out.dtype, out.data, out.dtype, elements(out));
  }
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

std::unique_ptr<Call> call_from(const Fields& fields, Scope& scope) {
  const std::string& name = fields["call"].word();
  if (name == "region") return std::make_unique<Region>(fields, scope);
  if (name == "check") return std::make_unique<Check>(fields, scope);
  if (name == "distinct_samples") return std::make_unique<DistinctSamples>(fields, scope);
  if (name == "constant") return std::make_unique<Constant>(fields, scope);
  if (name == "convert") return std::make_unique<Convert>(fields, scope);
  if (auto call = tensorwise_call(name, fields, scope)) return call;
  fields.refuse("is the unknown call " + name);
}

}  // namespace

Function::Function(const Fields& fields, Constants& constants)
    : value_count_(fields["values"].number(0, 1 << 16)), input_count_(fields["inputs"].number(0, value_count_)) {
  Scope scope{constants, value_count_, input_count_, {}};
  for (const Fields& each : fields["batches"].list()) scope.batches.push_back(std::make_shared<Batch>(each, scope));
  batch_count_ = scope.batches.size();
  for (const Fields& each : fields["calls"].list()) calls_.push_back(call_from(each, scope));
  for (const Fields& each : fields["outputs"].list()) outputs_.push_back(scope.value(each["value"]));
}

void Function::run(Frame& frame, Tensor* outputs) const {
  for (std::size_t at = 0; at < outputs_.size(); ++at) {
    if (!outputs[at].data) continue;
    check_well_formed(outputs[at], "an output");
    frame.destinations[outputs_[at]] = outputs[at];
  }
  for (const auto& call : calls_) call->run(frame);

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
  for (std::size_t at = 0, next = 0; at < outputs_.size(); ++at) {
    if (!outputs[at].data) outputs[at] = frame.values[outputs_[at]], outputs[at].data = results[next++].release();
  }
}

}  // namespace recexport
