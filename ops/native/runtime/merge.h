// Joining requests into one batch, and cutting its results apart, where the plan says that samples are independent.
#pragma once

#include "request.h"

namespace recexport {

// A request in the schema's form, checked alone: in a joined batch, two requests' errors could cancel each other.
struct Admitted {
  std::size_t number;  // among the caller's
  std::vector<Tensor> inputs;
  std::vector<int64_t> first_bags, first_ids;  // of each container's keys, and then its totals
  std::vector<int64_t> rows;                   // its share of each output
};

struct Group {
  const Admitted* first;
  std::size_t size;

  const Admitted* begin() const { return first; }
  const Admitted* end() const { return first + size; }
};

// The plan's `merge`.
class Merger {
 public:
  Merger(const Fields& fields, const std::vector<Port>& ports, std::size_t output_count);

  // The frame holds a request that has passed the schema's checks. Null if it must run alone.
  std::optional<Admitted> admit(std::size_t number, const Frame& frame) const;
  // Reorders the requests, so that each group is a run of them.
  std::vector<Group> grouped(std::vector<Admitted>& requests) const;
  std::vector<recexport_input> joined(Group group, Frame& memory) const;
  // The outputs of each request in turn, which may point into `outputs`.
  std::vector<Tensor> split(Group group, const std::vector<Tensor>& outputs, Frame& memory) const;

 private:
  struct Input {
    int64_t dim;                // along which requests are joined
    int64_t offsets_into = -1;  // the input whose rows it counts
    bool is_jagged = false;     // it is one of a `Jagged`
    bool has_end = false;       // those offsets are one more than the bags
  };
  struct Output {
    int64_t dim, input;  // it has as many rows as this input, or a multiple
  };

  // Inputs that are a jagged batch, whether in one of the schema's containers or as plain tensors. -1 stands for none.
  struct Jagged {
    std::vector<std::string> keys;  // only their number matters
    int64_t values, lengths, weights, strides, inverse;
    std::vector<bool> is_single;  // of each key: whether the model takes it to have one id in each bag
    // The model's assumption that a key has as many ids as another key, or as an input has rows.
    std::vector<std::pair<std::size_t, std::size_t>> as_key = {}, as_input = {};
  };

  bool admit_bags(const Jagged& container, const Frame& frame, Admitted& request) const;
  bool are_offsets(const Tensor& offsets, const Input& input, const Frame& frame) const;
  bool have_one_shape(const Admitted& a, const Admitted& b) const;
  void join_bags(const Jagged& container, std::size_t first_key, Group group, Tensor* to, Frame& memory) const;
  Tensor joined_offsets(std::size_t port, Group group, Frame& memory) const;

  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::vector<Jagged> containers_;
};

}  // namespace recexport
