#include "merge.h"

namespace recexport {
namespace {

// A larger joined call would be no faster for each row, and would delay its first request.
constexpr int64_t kEnoughRows = 256;

// For each block in turn, every request's part of it. `start(request, block)` counts steps along `dim`.
template <class Start>
Tensor interleaved(Group group, std::size_t port, int64_t dim, int64_t blocks, Frame& memory, Start start) {
  Tensor like = group.first->inputs[port];
  like.shape[dim] = 0;
  for (const Admitted& request : group) like.shape[dim] += request.inputs[port].shape[dim];
  const Tensor result = memory.temporary(bounded(like));
  const int64_t step = size_of(like, dim + 1, like.rank) * element_size(like.dtype);
  char* to = static_cast<char*>(result.data);
  for (int64_t block = 0; block < blocks; ++block) {
    for (const Admitted& request : group) {
      const int64_t first = start(request, block) * step, bytes = start(request, block + 1) * step - first;
      if (bytes) copy_bytes(to, static_cast<const char*>(request.inputs[port].data) + first, bytes), to += bytes;
    }
  }
  return result;
}

Tensor concatenated(Group group, std::size_t port, int64_t dim, Frame& memory) {
  return interleaved(group, port, dim, size_of(group.first->inputs[port], 0, dim), memory,
                     [&](const Admitted& request, int64_t block) { return block * request.inputs[port].shape[dim]; });
}

// In int64, so that no sum wraps. The call refuses one that the schema's type cannot hold.
int64_t* new_indices(Tensor& like, Frame& memory) {
  like.dtype = RECEXPORT_INT64, like = memory.temporary(bounded(like));
  return static_cast<int64_t*>(like.data);
}

}  // namespace

Merger::Merger(const Fields& fields, const std::vector<Port>& ports, std::size_t output_count) {
  const std::vector<Fields> inputs = fields["inputs"].list();
  fields.require(inputs.size() == ports.size(), "has other inputs than the schema");
  for (std::size_t at = 0; at < ports.size(); ++at) {
    Input& input = inputs_.emplace_back(Input{int64_t(inputs[at]["dim"].index(ports[at].rank))});
    if (!inputs[at].has("offsets_into")) continue;
    input.offsets_into = inputs[at]["offsets_into"].index(ports.size()), input.has_end = inputs[at]["has_end"].flag();
    inputs[at].require(ports[at].rank == 1 && is_index(ports[at].dtype), "holds no offsets");
  }
  for (const Fields& each : fields["bags"].list()) {
    // Indices have this rank or less, and are joined along their last dimension. Any other has its ids along the first.
    const auto port = [&](const char* role, int rank_of_indices) -> int64_t {
      const std::size_t at = each[role].index(ports.size());
      const Port& own = ports[at];
      const bool are_indices = is_index(own.dtype) && own.rank <= rank_of_indices && inputs_[at].dim == own.rank - 1;
      each[role].require(inputs_[at].offsets_into < 0 && (rank_of_indices ? are_indices : inputs_[at].dim == 0),
                         "does not fit its role");
      return inputs_[at].is_jagged = true, int64_t(at);
    };
    const std::size_t keys = each["keys"].number(1, 1 << 16);
    const bool is_variable = each.has("strides");
    containers_.push_back({std::vector<std::string>(keys), port("values", 0), port("lengths", is_variable ? 1 : 2),
                           each.has("weights") ? port("weights", 0) : -1, is_variable ? port("strides", 1) : -1,
                           is_variable ? port("inverse", 2) : -1, std::vector<bool>(keys)});
  }
  for (const Fields& each : fields["outputs"].list()) {
    outputs_.push_back({int64_t(each["dim"].index(RECEXPORT_MAX_RANK)), int64_t(each["input"].index(ports.size()))});
  }
  fields.require(output_count && outputs_.size() == output_count, "has other outputs than the schema");
  for (const Fields& each : fields["single_keys"].list()) {
    std::vector<bool>& is_single = containers_[each["bags"].index(containers_.size())].is_single;
    is_single[each["key"].index(is_single.size())] = true;
  }
  for (const Fields& each : fields["equal_counts"].list()) {
    Jagged& container = containers_[each["bags"].index(containers_.size())];
    const std::size_t keys = container.keys.size(), key = each["key"].index(keys);
    if (each.has("input")) container.as_input.emplace_back(key, each["input"].index(ports.size()));
    else container.as_key.emplace_back(key, each["other_key"].index(keys));
  }
}

std::optional<Admitted> Merger::admit(std::size_t number, const Frame& frame) const {
  Admitted request{number, {frame.values.begin(), frame.values.begin() + inputs_.size()}, {}, {}, {}};
  for (const Jagged& container : containers_) {
    if (!admit_bags(container, frame, request)) return {};
  }
  for (std::size_t at = 0; at < inputs_.size(); ++at) {
    if (inputs_[at].offsets_into >= 0 && !are_offsets(request.inputs[at], inputs_[at], frame)) return {};
  }
  for (const Output& output : outputs_) {
    const Input& input = inputs_[output.input];
    if (request.rows.emplace_back(request.inputs[output.input].shape[input.dim] - input.has_end) < 1) return {};
  }
  return request;
}

bool Merger::admit_bags(const Jagged& container, const Frame& frame, Admitted& request) const {
  const std::vector<std::string>& keys = container.keys;
  const Tensor& lengths = frame.values[container.lengths];
  const std::size_t first = request.first_bags.size();
  request.first_bags.resize(first + keys.size() + 1), request.first_ids.resize(first + keys.size() + 1);
  int64_t *const first_bag = &request.first_bags[first], *const first_id = &request.first_ids[first];
  const Tensor* const strides = container.strides < 0 ? nullptr : &frame.values[container.strides];
  const int64_t ids = frame.values[container.values].shape[0];
  if (container.weights >= 0 && frame.values[container.weights].shape[0] != ids) return false;
  find_first_bags(keys, strides, elements(lengths), first_bag);
  find_first_ids(keys, first_bag, lengths, ids, first_id);
  const Tensor* const inverse = strides ? &frame.values[container.inverse] : nullptr;
  if (inverse && (inverse->rank != 2 || inverse->shape[0] != int64_t(keys.size()))) return false;
  if (lengths.rank == 2 && lengths.shape[0] != int64_t(keys.size())) return false;
  const auto ids_of = [&](std::size_t key) { return first_id[key + 1] - first_id[key]; };
  for (int64_t key = 0; key < int64_t(keys.size()); ++key) {
    const int64_t bags = first_bag[key + 1] - first_bag[key], samples = inverse ? inverse->shape[1] : bags;
    if (inverse && (bags > samples || first_outside(*inverse, key * samples, samples, bags) >= 0)) return false;
    if (!container.is_single[key]) continue;
    if (ids_of(key) != bags || first_outside(lengths, first_bag[key], bags, 2) >= 0) return false;
  }
  for (const auto& [key, other] : container.as_key) {
    if (ids_of(key) != ids_of(other)) return false;
  }
  for (const auto& [key, input] : container.as_input) {
    if (ids_of(key) != frame.values[input].shape[inputs_[input].dim]) return false;
  }
  return true;
}

bool Merger::are_offsets(const Tensor& offsets, const Input& input, const Frame& frame) const {
  const int64_t total = frame.values[input.offsets_into].shape[0];
  if (offsets.shape[0] <= input.has_end || index_at(offsets, 0)) return false;
  bool are_sorted = false;
  with_indices(offsets, [&](auto* each) { are_sorted = std::is_sorted(each, each + offsets.shape[0]); });
  const int64_t last = index_at(offsets, offsets.shape[0] - 1);
  return are_sorted && (input.has_end ? last == total : last <= total);
}

bool Merger::have_one_shape(const Admitted& a, const Admitted& b) const {
  for (std::size_t at = 0; at < inputs_.size(); ++at) {
    for (int dim = 0; dim < a.inputs[at].rank; ++dim) {
      if (dim != inputs_[at].dim && a.inputs[at].shape[dim] != b.inputs[at].shape[dim]) return false;
    }
  }
  return true;
}

std::vector<Group> Merger::grouped(std::vector<Admitted>& requests) const {
  std::vector<Group> groups;
  for (std::size_t first = 0, end; first < requests.size(); first = end) {
    int64_t rows = requests[first].rows[0];
    for (std::size_t at = end = first + 1; at < requests.size(); ++at) {
      if (rows + requests[at].rows[0] > kEnoughRows || !have_one_shape(requests[first], requests[at])) continue;
      rows += requests[at].rows[0], std::swap(requests[end++], requests[at]);
    }
    groups.push_back({&requests[first], end - first});
  }
  return groups;
}

std::vector<recexport_input> Merger::joined(Group group, Frame& memory) const {
  std::vector<Tensor> tensors(inputs_.size());
  for (std::size_t at = 0; at < inputs_.size(); ++at) {
    if (inputs_[at].is_jagged) continue;
    tensors[at] = inputs_[at].offsets_into < 0 ? concatenated(group, at, inputs_[at].dim, memory)
                                               : joined_offsets(at, group, memory);
  }
  std::size_t first_key = 0;
  for (const Jagged& container : containers_) {
    join_bags(container, first_key, group, tensors.data(), memory), first_key += container.keys.size() + 1;
  }
  std::vector<recexport_input> inputs;
  for (const Tensor& tensor : tensors) inputs.push_back({tensor, nullptr, 0, 0});
  return inputs;
}

// Ids lie key by key, so each key's part of every request comes before the next key's.
void Merger::join_bags(const Jagged& container, std::size_t first_key, Group group, Tensor* to, Frame& memory) const {
  const auto keys = int64_t(container.keys.size());
  const auto first_id = [&](const Admitted& request, int64_t key) { return request.first_ids[first_key + key]; };
  const auto first_bag = [&](const Admitted& request, int64_t key) { return request.first_bags[first_key + key]; };
  for (int64_t port : {container.values, container.weights}) {
    if (port >= 0) to[port] = interleaved(group, port, 0, keys, memory, first_id);
  }
  to[container.lengths] =
      interleaved(group, container.lengths, inputs_[container.lengths].dim, keys, memory, first_bag);
  if (container.strides < 0) return;

  Tensor &strides = to[container.strides], &inverse = to[container.inverse];
  strides = vector_of(0, keys), inverse = {nullptr, 0, 2, {keys, 0}};
  for (const Admitted& request : group) inverse.shape[1] += request.inputs[container.inverse].shape[1];
  int64_t *const bags = new_indices(strides, memory), *rows = new_indices(inverse, memory);
  for (int64_t key = 0; key < keys; ++key) {
    bags[key] = 0;
    for (const Admitted& request : group) {
      const Tensor& own = request.inputs[container.inverse];
      for (int64_t at = 0; at < own.shape[1]; ++at) *rows++ = index_at(own, key * own.shape[1] + at) + bags[key];
      bags[key] += first_bag(request, key + 1) - first_bag(request, key);
    }
  }
}

Tensor Merger::joined_offsets(std::size_t port, Group group, Frame& memory) const {
  const Input& input = inputs_[port];
  Tensor result = vector_of(0, input.has_end);
  for (const Admitted& request : group) result.shape[0] += request.inputs[port].shape[0] - input.has_end;
  int64_t *to = new_indices(result, memory), total = 0;
  for (const Admitted& request : group) {
    const Tensor& own = request.inputs[port];
    for (int64_t at = 0; at < own.shape[0] - input.has_end; ++at) *to++ = index_at(own, at) + total;
    total += request.inputs[input.offsets_into].shape[0];
  }
  if (input.has_end) *to = total;
  return result;
}

std::vector<Tensor> Merger::split(Group group, const std::vector<Tensor>& outputs, Frame& memory) const {
  std::vector<Tensor> parts(group.size * outputs.size());
  for (std::size_t at = 0; at < outputs.size(); ++at) {
    const Tensor& whole = outputs[at];
    const int64_t dim = outputs_[at].dim;
    int64_t rows = 0, first = 0;
    for (const Admitted& request : group) rows += request.rows[at];
    if (dim >= whole.rank) damaged("the plan cuts a result along a dimension that it lacks");
    const int64_t blocks = size_of(whole, 0, dim),
                  step = size_of(whole, dim + 1, whole.rank) * element_size(whole.dtype);
    for (std::size_t number = 0; number < group.size; ++number) {
      Tensor& part = parts[number * outputs.size() + at] = whole;
      part.shape[dim] = whole.shape[dim] * group.first[number].rows[at] / rows;
      char* const from = static_cast<char*>(whole.data) + first * step;
      const int64_t bytes = part.shape[dim] * step;
      part.data = blocks == 1 ? from : memory.temporary(part).data, first += part.shape[dim];
      for (int64_t block = 0; blocks > 1 && bytes && block < blocks; ++block) {
        std::memcpy(static_cast<char*>(part.data) + block * bytes, from + block * whole.shape[dim] * step, bytes);
      }
    }
  }
  return parts;
}

}  // namespace recexport
