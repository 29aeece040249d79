#include "request.h"

#include <cstdio>
#include <numeric>
#include <utility>

namespace recexport {
namespace {

Tensor converted(const Tensor& tensor, int dtype, Frame& frame) {
  Tensor like = tensor;
  like.dtype = dtype;
  const Tensor copy = frame.temporary(like);
  convert(tensor.data, tensor.dtype, copy.data, dtype, elements(copy));
  return copy;
}

// `holding` may say what the port is for.
[[noreturn]] void refuse_type(const Tensor& given, const Port& port, const std::string& holding = "") {
  double first;
  convert(given.data, given.dtype, &first, RECEXPORT_FLOAT64, 1);
  char digits[32];
  std::snprintf(digits, sizeof digits, "%g", first);
  bad_input(port.name, holding, " must be ", dtype_name(port.dtype), ", not ", dtype_name(given.dtype),
            " (it starts with ", digits, ")");
}

// A uint64 from 2^63 on becomes negative.
Tensor as_indices(const Tensor& tensor, const Port& port, Frame& frame) {
  if (is_index(tensor.dtype)) return tensor;
  if (!is_integer(tensor.dtype) && elements(tensor)) refuse_type(tensor, port);
  return converted(tensor, RECEXPORT_INT64, frame);
}

// The least and the most integer that both types hold, as far as int64 reaches.
std::pair<int64_t, int64_t> common_range(int from, int to) {
  const int bits = std::min(8 * int(element_size(to)) - !is_unsigned(to), 63);
  const int64_t most = INT64_MAX >> (63 - bits);
  return {is_unsigned(from) || is_unsigned(to) ? 0 : -most - 1, most};
}

Tensor lengths_between(const Tensor& offsets, const std::string& name, Frame& frame) {
  if (offsets.rank != 1 || !offsets.shape[0]) {
    bad_input(name, ": the offsets have shape ", shape_text(offsets), ", but must have one dimension, and start at 0");
  }
  if (const int64_t start = index_at(offsets, 0)) bad_input(name, ": the offsets start at ", start, ", not at 0");
  const Tensor lengths = frame.temporary(vector_of(RECEXPORT_INT64, offsets.shape[0] - 1));
  auto* to = static_cast<std::uint64_t*>(lengths.data);  // bad offsets wrap, into lengths that are refused
  with_indices(offsets, [&](auto* from) {
    for (int64_t i = 0; i < lengths.shape[0]; ++i) to[i] = std::uint64_t(from[i + 1]) - std::uint64_t(from[i]);
  });
  return lengths;
}

// The runs of a tensor's first dimension at `places`, where run k goes from starts[k] to starts[k + 1]. A place of -1
// stands for `absent` rows of zeros.
Tensor gathered(const Tensor& from, const int64_t* starts, const std::vector<int64_t>& places, int64_t absent,
                Frame& frame) {
  const auto rows_at = [&](int64_t place) { return place < 0 ? absent : starts[place + 1] - starts[place]; };
  Tensor like = from;
  like.shape[0] = 1;
  const int64_t row_bytes = bytes_of(like);
  like.shape[0] = 0;
  for (int64_t place : places) like.shape[0] += rows_at(place);
  if (row_bytes && like.shape[0] > kLargest / row_bytes) throw std::bad_alloc();
  const Tensor result = frame.temporary(like);
  char* to = static_cast<char*>(result.data);
  for (int64_t place : places) {
    const int64_t bytes = rows_at(place) * row_bytes;
    if (place < 0) std::memset(to, 0, bytes);
    else if (bytes) std::memcpy(to, static_cast<const char*>(from.data) + starts[place] * row_bytes, bytes);
    to += bytes;
  }
  return result;
}

}  // namespace

Port::Port(const Fields& fields, bool skips_bad_ids)
    : name(fields["name"].word()), dtype(dtype_from(fields["dtype"])), rank(int(fields["shape"].list().size())),
      role(Role(fields["role"].choice({"tensor", "values", "weights", "lengths", "strides", "inverse"}))),
      skips_bad_ids(skips_bad_ids && !fields["id_limits"].is_empty()) {}

RequestReader::RequestReader(const Fields& schema) {
  const bool skips_bad_ids = schema["on_bad_id"].word() == "skip";
  for (const Fields& fields : schema["inputs"].list()) {
    const auto number = int64_t(ports_.size());
    const Port::Role role = ports_.emplace_back(fields, skips_bad_ids).role;
    if (role == Port::values) {
      Container& container = containers_.emplace_back();
      container.values = number, container.keys = fields["keys"].words();
      const std::string& name = ports_.back().name;  // such as kjt_values
      const std::size_t suffix = name.rfind("values");
      container.name = suffix != name.npos && suffix > 1 ? name.substr(0, suffix - 1) : name;
      const std::vector<std::string> unread = fields["unread_keys"].words();
      for (const std::string& key : container.keys) {
        container.is_unread.push_back(std::find(unread.begin(), unread.end(), key) != unread.end());
      }
    } else if (role != Port::tensor) {
      fields.require(!containers_.empty(), "follows no values");
      Container& last = containers_.back();
      int64_t* const members[] = {&last.weights, &last.lengths, &last.strides, &last.inverse};
      *members[role - Port::weights] = number;
    }
  }
  for (Container& container : containers_) {
    schema.require(container.lengths >= 0, "has values without lengths");
    for (std::size_t key = 0; key < container.keys.size(); ++key) container.numbers.emplace(container.keys[key], key);
  }
}

void RequestReader::read(const recexport_input* inputs, Frame& frame) const {
  for (std::size_t at = 0; at < ports_.size(); ++at) {
    const Port& port = ports_[at];
    check_well_formed(frame.values[at] = inputs[at].tensor, port.name);
    if (port.role >= Port::lengths) frame.values[at] = as_indices(frame.values[at], port, frame);
    if ((inputs[at].keys && port.role != Port::lengths && port.role != Port::inverse) ||
        (inputs[at].holds_offsets && port.role != Port::lengths)) {
      bad_input(port.name, " takes neither keys nor offsets");
    }
  }
  for (const Container& container : containers_) rearrange(container, inputs, frame);
  for (std::size_t at = 0; at < ports_.size(); ++at) {
    const Tensor& value = frame.values[at];
    if (value.rank != ports_[at].rank) {
      bad_input(ports_[at].name, " has shape ", shape_text(value), ", but must have ", ports_[at].rank, " dimensions");
    }
    if (value.dtype != ports_[at].dtype) frame.values[at] = in_type_of(at, frame);
  }
}

void RequestReader::rearrange(const Container& container, const recexport_input* inputs, Frame& frame) const {
  const recexport_input& given = inputs[container.lengths];
  const Port& port = ports_[container.lengths];
  const Tensor& values = frame.values[container.values];
  Tensor& lengths = frame.values[container.lengths];
  if (values.rank == 0) bad_input(ports_[container.values].name, " must have at least one dimension");
  if (container.weights >= 0) {
    const Tensor& weights = frame.values[container.weights];
    if (weights.rank == 0 || weights.shape[0] != values.shape[0]) {
      bad_input(ports_[container.weights].name, " has shape ", shape_text(weights), " for ", values.shape[0],
                " values");
    }
  }
  if (given.holds_offsets) lengths = lengths_between(lengths, container.name, frame);
  const std::vector<int64_t> places = given.keys ? reorder(container, given, frame) : std::vector<int64_t>();
  if (container.inverse >= 0 && (given.keys || inputs[container.inverse].keys)) {
    reorder_inverse(container, inputs[container.inverse], places, frame);
  }
  // As a KeyedJaggedTensor holds them, lengths are flat and strides a column.
  if (const auto keys = int64_t(container.keys.size()); port.rank == 2 && lengths.rank == 1) {
    const int64_t samples = keys ? lengths.shape[0] / keys : 0;
    if (samples * keys != lengths.shape[0]) {
      bad_input(container.name, " has ", lengths.shape[0], " lengths, which its ", keys, " keys cannot share");
    }
    lengths = {lengths.data, lengths.dtype, 2, {keys, samples}};
  }
  if (container.strides >= 0) {
    if (Tensor& strides = frame.values[container.strides]; strides.rank == 2 && strides.shape[1] == 1) strides.rank = 1;
  }
}

// Where each of the schema's keys is among the request's, or -1 for an unread one that it lacks.
std::vector<int64_t> RequestReader::places_of_keys(const Container& container, const recexport_input& given,
                                                   int64_t port) const {
  const std::string& name = port == container.lengths ? container.name : ports_[port].name;
  if (container.keys.empty() && ports_[container.lengths].rank == 1) bad_input(name, " takes no keys");
  std::vector<int64_t> places(container.keys.size(), -1);
  for (int at = 0; at < given.key_count; ++at) {
    if (!given.keys[at]) bad_input("key ", at, " of ", name, " is null");
    const auto found = container.numbers.find(given.keys[at]);
    if (found == container.numbers.end()) continue;
    if (const int64_t other = std::exchange(places[found->second], at); other >= 0) {
      bad_input("feature ", in_quotes(found->first), " is a duplicate key of ", name, ", at ", other, " and ", at);
    }
  }
  for (std::size_t key = 0; key < places.size(); ++key) {
    if (places[key] < 0) places[key] = places[container.numbers.at(container.keys[key])];  // the schema repeats it
    if (places[key] < 0 && !container.is_unread[key]) {
      bad_input("feature ", in_quotes(container.keys[key]), " is missing from ", name);
    }
  }
  return places;
}

// Returns the places of the keys.
std::vector<int64_t> RequestReader::reorder(const Container& container, const recexport_input& given,
                                            Frame& frame) const {
  const std::vector<int64_t> places = places_of_keys(container, given, container.lengths);
  const std::vector<std::string> keys(given.keys, given.keys + std::max(given.key_count, 0));
  Tensor& lengths = frame.values[container.lengths];
  if (lengths.rank > 2 || (lengths.rank == 2 && lengths.shape[0] != given.key_count)) {
    bad_input(ports_[container.lengths].name, " has shape ", shape_text(lengths), " for ", given.key_count, " keys");
  }
  lengths = {lengths.data, lengths.dtype, 1, {elements(lengths)}};
  Tensor* const strides = container.strides < 0 ? nullptr : &frame.values[container.strides];

  std::vector<int64_t> first_bag(keys.size() + 1), first_id(keys.size() + 1);
  find_first_bags(keys, strides, lengths.shape[0], first_bag.data());
  find_first_ids(keys, first_bag.data(), lengths, frame.values[container.values].shape[0], first_id.data());
  for (int64_t port : {container.values, container.weights}) {
    if (port >= 0) frame.values[port] = gathered(frame.values[port], first_id.data(), places, 0, frame);
  }
  // An absent key gets an empty bag for each sample or, in a variable batch, one for all.
  const int64_t absent = strides ? 1 : keys.empty() ? 0 : first_bag[1];
  lengths = gathered(lengths, first_bag.data(), places, absent, frame);
  if (!strides) return places;
  *strides = frame.temporary(vector_of(RECEXPORT_INT64, places.size()));
  std::transform(places.begin(), places.end(), static_cast<int64_t*>(strides->data),
                 [&](int64_t place) { return place < 0 ? absent : first_bag[place + 1] - first_bag[place]; });
  return places;
}

// `of_bags` are the places of the keys among the request's bags, or empty if those are in the schema's order.
void RequestReader::reorder_inverse(const Container& container, const recexport_input& given,
                                    const std::vector<int64_t>& of_bags, Frame& frame) const {
  Tensor& inverse = frame.values[container.inverse];
  const int64_t count = given.keys ? given.key_count : int64_t(container.keys.size());
  if (inverse.rank != 2 || inverse.shape[0] != count) {
    bad_input(ports_[container.inverse].name, " has shape ", shape_text(inverse), " for ", count, " keys");
  }
  std::vector<int64_t> starts(count + 1);
  std::iota(starts.begin(), starts.end(), 0);
  std::vector<int64_t> places(starts.begin(), starts.end() - 1);
  if (given.keys) places = places_of_keys(container, given, container.inverse);
  // TorchRec keeps the inverse indices of a key that it drops.
  for (std::size_t key = 0; key < of_bags.size(); ++key) places[key] = of_bags[key] < 0 ? -1 : places[key];
  inverse = gathered(inverse, starts.data(), places, 1, frame);
}

// Refuses where that would change a value's meaning.
Tensor RequestReader::in_type_of(std::size_t at, Frame& frame) const {
  const Port& port = ports_[at];
  const Tensor& given = frame.values[at];
  const bool are_integers = is_integer(given.dtype) && is_integer(port.dtype);
  if (!are_integers && elements(given) && !(port.role == Port::weights && is_floating(given.dtype))) {
    const Container* const container = keyed_container_of(at);
    refuse_type(given, port, container ? text(" (the ids of ", some_of(container->keys), ")") : "");
  }
  const Tensor result = converted(given, port.dtype, frame);
  if (!are_integers || (port.dtype == RECEXPORT_INT64 && given.dtype != RECEXPORT_UINT64)) return result;
  const Tensor wide = as_indices(given, port, frame);
  const auto [least, most] = common_range(given.dtype, port.dtype);
  for (int64_t position = 0, count = elements(wide), size = element_size(port.dtype); position < count; ++position) {
    const int64_t value = index_at(wide, position);
    if (value >= least && value <= most) continue;
    if (!port.skips_bad_ids || is_unsigned(port.dtype)) refuse_unfit(at, position, value, frame);
    std::memset(static_cast<char*>(result.data) + position * size, 0xff, size);  // -1, which is skipped
  }
  return result;
}

// The container whose values this port holds, if it has keys.
const Container* RequestReader::keyed_container_of(std::size_t port) const {
  for (const Container& container : containers_) {
    if (container.values == int64_t(port) && !container.keys.empty()) return &container;
  }
  return nullptr;
}

void RequestReader::refuse_unfit(std::size_t at, int64_t position, int64_t number, const Frame& frame) const {
  const char* const type = dtype_name(ports_[at].dtype);
  const std::string value = is_unsigned(frame.values[at].dtype) ? text(std::uint64_t(number)) : text(number);
  const Container* const container = keyed_container_of(at);
  if (!container || frame.values[at].rank != 1) {
    bad_input(ports_[at].name, ": ", value, " at position ", position, " does not fit ", type);
  }
  const Tensor& lengths = frame.indices(container->lengths);
  std::vector<int64_t> first_bag(container->keys.size() + 1), first_id(first_bag.size());
  const Tensor* strides = container->strides < 0 ? nullptr : &frame.indices(container->strides);
  find_first_bags(container->keys, strides, elements(lengths), first_bag.data());
  find_first_ids(container->keys, first_bag.data(), lengths, frame.values[at].shape[0], first_id.data());
  const int64_t key = std::upper_bound(first_id.begin(), first_id.end(), position) - first_id.begin() - 1;
  bad_input("feature ", in_quotes(container->keys[key]), ": id ", value, " at position ", position - first_id[key],
            " does not fit ", type, ", the type of the ids at export");
}

}  // namespace recexport
