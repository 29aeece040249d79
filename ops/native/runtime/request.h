// Bringing a request into the schema's form: its key order, its integer types, and lengths rather than offsets.
// Python's programs ask for this too, on every route.
#pragma once

#include <unordered_map>

#include "frame.h"

namespace recexport {

struct Port {
  enum Role { tensor, values, weights, lengths, strides, inverse };

  std::string name;
  int dtype, rank;
  Role role;
  bool skips_bad_ids;

  Port(const Fields& fields, bool skips_bad_ids);
};

// The ports of one jagged container, by their numbers. One that it lacks is -1.
struct Container {
  int64_t values, weights = -1, lengths = -1, strides = -1, inverse = -1;
  std::string name;  // for errors
  std::vector<std::string> keys;
  std::vector<bool> is_unread;
  std::unordered_map<std::string_view, std::size_t> numbers;  // of the keys
};

class RequestReader {
 public:
  explicit RequestReader(const Fields& schema);
  RequestReader(const RequestReader&) = delete;

  const std::vector<Port>& ports() const { return ports_; }
  // Sets the frame's first values. An input that is already in the schema's form is not copied.
  void read(const recexport_input* inputs, Frame& frame) const;

 private:
  void rearrange(const Container& container, const recexport_input* inputs, Frame& frame) const;
  std::vector<int64_t> reorder(const Container& container, const recexport_input& lengths, Frame& frame) const;
  void reorder_inverse(const Container& container, const recexport_input& inverse, const std::vector<int64_t>& of_bags,
                       Frame& frame) const;
  std::vector<int64_t> places_of_keys(const Container& container, const recexport_input& given, int64_t port) const;
  Tensor in_type_of(std::size_t port, Frame& frame) const;
  const Container* keyed_container_of(std::size_t port) const;
  [[noreturn]] void refuse_unfit(std::size_t port, int64_t position, int64_t number, const Frame& frame) const;

  std::vector<Port> ports_;
  std::vector<Container> containers_;
};

}  // namespace recexport
