#include "served.h"

#include <charconv>
#include <nlohmann/json.hpp>

namespace triton {
namespace {

using nlohmann::json;

json config_of(Model* model) {
  Message* message;
  check(TRITONBACKEND_ModelConfig(model, 1, &message));
  const std::unique_ptr<Message, Error* (*)(Message*)> owned(message, TRITONSERVER_MessageDelete);
  const char* text;
  size_t bytes;
  check(TRITONSERVER_MessageSerializeToJson(message, &text, &bytes));
  return json::parse(text, text + bytes);
}

std::string parameter_of(const json& config, const std::string& name, const char* otherwise) {
  return config.value(json::json_pointer("/parameters/" + name + "/string_value"), otherwise);
}

// As `interface_of` in plugin/triton_server/config.py.
json interface_of(const json& schema) {
  json interface;
  for (const char* side : {"inputs", "outputs"}) {
    interface[side] = json::array();
    for (const json& port : schema.at(side)) {
      json shape = json::array();
      for (const json& size : port.at("shape")) shape.push_back(size.is_number() ? size : json(-1));
      interface[side].push_back(
          {{"name", port.at("name")}, {"dtype", port.at("dtype")}, {"shape", shape}, {"keys", port.at("keys")}});
    }
  }
  return interface;
}

}  // namespace

Served::Served(Model* of) {
  const char* folder;
  int kind;
  uint64_t version;
  check(TRITONBACKEND_ModelRepository(of, &kind, &folder)), check(TRITONBACKEND_ModelVersion(of, &version));
  const json config = config_of(of);
  const std::string path = folder + ("/" + std::to_string(version)) + "/model.pt2";
  recexport_model* opened;
  if (recexport_open(path.c_str(), RECEXPORT_VERIFY_TABLES, &opened)) throw Failure(kInternal, recexport_last_error());
  model.reset(opened);

  // Triton sees no keys, and ids in another order would get plausible wrong scores.
  const json interface = interface_of(json::parse(recexport_schema(opened)));
  if (interface != json::parse(parameter_of(config, "interface", "null"), nullptr, false)) {
    throw Failure(kInvalidArgument, path + " has other tensors or keys than config.pbtxt: " + interface.dump());
  }
  if (config.value("max_batch_size", 0) < 1) throw Failure(kInvalidArgument, "max_batch_size must be at least 1");
  for (const json& port : interface["inputs"]) input_ranks.push_back(int(port["shape"].size()));

  const std::string given = parameter_of(config, "threads", "0");
  const auto [end, problem] = std::from_chars(given.data(), given.data() + given.size(), threads);
  if (problem != std::errc() || *end || threads < 0) {
    throw Failure(kInvalidArgument, "the parameter threads must be a whole number, not '" + given + "'");
  }
}

}  // namespace triton
