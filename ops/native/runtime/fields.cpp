// The only file that includes the JSON library, which is slow to compile.
#include "fields.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "errors.h"

namespace recexport {
namespace {

using Json = nlohmann::json;

const Json& json_of(const std::shared_ptr<const void>& node) { return *static_cast<const Json*>(node.get()); }

bool is_within(const Json& value, int64_t least, int64_t most) {
  if (!value.is_number_integer() || (value.is_number_unsigned() && value.get<std::uint64_t>() > INT64_MAX))
    return false;
  return value.get<int64_t>() >= least && value.get<int64_t>() <= most;
}

}  // namespace

int64_t times(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product) || product > kLargest) damaged("a size in the plan is too large");
  return product;
}

Fields Fields::parse(std::string_view json, const std::string& name) {
  auto document = std::make_shared<const Json>(Json::parse(json, nullptr, /*allow_exceptions=*/false));
  if (document->is_discarded()) damaged(name, " is not JSON");
  return {std::move(document), name};
}

void Fields::refuse(const std::string& why) const { damaged(path_, " ", why); }

bool Fields::has(const std::string& name) const {
  const Json& json = json_of(node_);
  return json.contains(name) && !json[name].is_null();
}

Fields Fields::operator[](const std::string& name) const {
  if (!has(name)) refuse("lacks " + name);
  return {{node_, &json_of(node_)[name]}, path_ + "." + name};
}

std::vector<Fields> Fields::list() const {
  require(json_of(node_).is_array(), "is not a list");
  std::vector<Fields> items;
  for (const Json& item : json_of(node_)) items.push_back({{node_, &item}, text(path_, "[", items.size(), "]")});
  return items;
}

std::vector<std::string> Fields::names() const {
  require(json_of(node_).is_object(), "is not an object");
  std::vector<std::string> found;
  for (const auto& field : json_of(node_).items()) found.push_back(field.key());
  return found;
}

bool Fields::is_number() const { return json_of(node_).is_number(); }
bool Fields::is_empty() const { return json_of(node_).empty(); }

int64_t Fields::number(int64_t least, int64_t most) const {
  if (!is_within(json_of(node_), least, most)) refuse(text("is not a whole number from ", least, " to ", most));
  return json_of(node_).get<int64_t>();
}

std::vector<int64_t> Fields::numbers(int64_t least, int64_t most) const {
  require(json_of(node_).is_array(), "is not a list");
  std::vector<int64_t> found;
  for (const Json& item : json_of(node_)) {
    if (!is_within(item, least, most)) refuse(text("holds other than whole numbers from ", least, " to ", most));
    found.push_back(item.get<int64_t>());
  }
  return found;
}

float Fields::real() const {
  if (is_number()) return float(json_of(node_).get<double>());
  const float special[] = {INFINITY, -INFINITY, NAN};
  return special[choice({"inf", "-inf", "nan"})];
}

bool Fields::flag() const {
  require(json_of(node_).is_boolean(), "is neither true nor false");
  return json_of(node_).get<bool>();
}

const std::string& Fields::word() const {
  require(json_of(node_).is_string(), "is not a string");
  return json_of(node_).get_ref<const std::string&>();
}

std::vector<std::string> Fields::words() const {
  std::vector<std::string> found;
  for (const Fields& item : list()) found.push_back(item.word());
  return found;
}

int Fields::choice(std::initializer_list<std::string_view> names) const {
  const auto found = std::find(names.begin(), names.end(), word());
  if (found == names.end()) refuse("is the unknown " + in_quotes(word()));
  return int(found - names.begin());
}

}  // namespace recexport
