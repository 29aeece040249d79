#include "model.h"

#include <shared_mutex>

#include "update.h"

namespace recexport {

Fields parse_plan(std::string_view json) {
  const Fields plan = Fields::parse(json, "plan");
  if (const int64_t version = plan["version"].number(1); version > kPlanVersion) {
    unsupported("has a plan of version ", version, ", from a newer recexport; this one reads up to ", kPlanVersion);
  }
  return plan;
}

Binding::Binding(const Fields& plan, std::vector<Stored> given, const Stored& literals) : weights(std::move(given)) {
  Constants constants(plan, weights, literals);
  for (const Fields& each : plan["functions"].list()) functions.emplace_back(each, constants);
  tables = constants.tables(), places = constants.places, is_copied = constants.is_copied;
}

Model::Model(Fields plan, std::string schema_json, Stored literals, std::vector<Stored> weights, Files files)
    : schema_text(std::move(schema_json)), plan_(std::move(plan)), literals_(std::move(literals)),
      files_(std::move(files)), first_weights_(weights) {
  for (const Fields& weight : plan_["weights"].list()) {
    weight_names.push_back(weight["name"].word()), is_fixed_.push_back(weight.has("fixed_at"));
  }
  plan_.require(weights.size() == weight_names.size(), "has other weights than it is given");
  binding_ = std::make_unique<Binding>(plan_, std::move(weights), literals_);
  require_files_unchanged();
  if (schema_text.empty()) return;

  const Fields schema = Fields::parse(schema_text, "schema");
  if (schema.has("state_dict")) state_dict_ = schema["state_dict"];
  for (const Port& port : reader_.emplace(schema).ports()) input_names.push_back(port.name);
  for (const Fields& port : schema["outputs"].list()) output_names.push_back(port["name"].word());
  const std::vector<Function>& functions = binding_->functions;
  plan_.require(functions.size() == 1 && functions[0].input_count() == input_names.size() &&
                    functions[0].output_count() == output_names.size(),
                "does not fit the schema");
  if (plan_.has("merge")) merger_.emplace(plan_["merge"], reader_->ports(), output_names.size());
}

void Model::require_files_unchanged() const {
  for (const auto& file : files_) file->require_unchanged();
}

std::optional<Admitted> Model::admit(std::size_t number, const recexport_input* inputs, Frame& frame) const {
  const std::shared_lock guard(calls_);
  const Function& function = binding_->functions[0];
  function.start(frame), reader_->read(inputs, frame), function.check_sizes(frame);
  return merger_->admit(number, frame);
}

void Model::run(std::size_t number, const recexport_input* inputs, std::size_t input_count, Tensor* outputs,
                std::size_t output_count, Team team, Timers timers) const {
  const std::shared_lock guard(calls_);
  if (number >= binding_->functions.size()) damaged("the plan has no function ", number);
  const Function& function = binding_->functions[number];
  if (input_count != function.input_count() || output_count != function.output_count()) {
    bad_input("the model has ", function.input_count(), " inputs and ", function.output_count(), " outputs, not ",
              input_count, " and ", output_count);
  }
  if (timers.seconds && timers.count != function.timer_count()) damaged("the plan has other labels than steps");
  static thread_local Frame kept;
  const std::unique_ptr<Frame, void (*)(Frame*)> frame(&kept, [](Frame* used) { used->finish(); });
  function.start(*frame), frame->team = team, frame->seconds = timers.seconds;
  if (reader_) {
    reader_->read(inputs, *frame);
  } else {
    for (std::size_t at = 0; at < input_count; ++at)
      check_well_formed(frame->values[at] = inputs[at].tensor, "an input");
  }
  try {
    function.run(*frame, outputs, [this] { require_files_unchanged(); });
  } catch (const Error&) {  // another file's weights can make a good request look bad
    require_files_unchanged();
    throw;
  }
}

void Model::read_weight(const char* name, Tensor& weight) const {
  const std::shared_lock guard(calls_);
  const Tensor& own = binding_->weights[weight_named(weight_names, name)].tensor;
  void* const to = weight.data;
  if (to && (weight.dtype != own.dtype || !same_shape(own, weight))) {
    bad_input("weight ", in_quotes(name), " is ", type_text(own), ", which the memory for it is not");
  }
  if (to) convert(own.data, own.dtype, to, own.dtype, elements(own));
  require_files_unchanged();
  weight = own, weight.data = to;
}

}  // namespace recexport
