// One call of a function: its values, and the memory that it has allocated.
#pragma once

#include "batch.h"
#include "constants.h"
#include "threads.h"

namespace recexport {

// What the parts of a function may refer to, as they are read.
struct Scope {
  Constants& constants;
  std::size_t value_count, input_count;
  std::vector<std::shared_ptr<const Batch>> batches;

  int64_t value(const Fields& index) const { return int64_t(index.index(value_count)); }
};

struct Frame {
  std::vector<Tensor> values;        // one that is not yet computed has rank -1
  std::vector<Tensor> destinations;  // the caller's memory for a value, where it has data
  Team team;

  // A frame keeps its vectors from call to call.
  void start(std::size_t value_count, std::size_t batch_count) {
    values.assign(value_count, Tensor{nullptr, 0, -1, {}}), destinations.assign(value_count, Tensor{});
    if (bags_.size() < batch_count) bags_.resize(batch_count);
    for (Bags& bags : bags_) bags.batch = nullptr;
  }
  void finish() { owned_.clear(); }

  const Tensor& at(int64_t value) const {
    if (values[value].rank < 0) damaged("the plan reads value ", value, " before it is computed");
    return values[value];
  }

  // A value that must be int32 or int64, of this rank unless that is -1.
  const Tensor& indices(int64_t value, int rank = -1) const {
    const Tensor& found = at(value);
    if (!is_index(found.dtype) || (rank >= 0 && found.rank != rank)) {
      bad_input("the batch does not fit the model's shapes: it gives ", type_text(found), " for indices");
    }
    return found;
  }

  // Memory of this type and shape, until the call ends.
  Tensor temporary(Tensor like) {
    like.data = owned_.emplace_back(allocate(bytes_of(like))).get();
    return like;
  }

  // Defines a value, in the caller's memory if that fits, and returns it for writing.
  const Tensor& define(int64_t value, const Tensor& like) {
    if (values[value].rank >= 0) damaged("the plan computes value ", value, " twice");
    const Tensor& given = destinations[value];
    return values[value] = given.data && given.dtype == like.dtype && same_shape(given, like) ? given : temporary(like);
  }

  // Defines a value as memory that is there already, and that lasts as long as the call.
  void alias(int64_t value, const Tensor& like, const void* data) {
    if (values[value].rank >= 0) damaged("the plan computes value ", value, " twice");
    values[value] = like, values[value].data = const_cast<void*>(data);
  }

  // Takes over memory that `temporary` gave. It is null for any other.
  Memory release(const void* data) {
    const auto found =
        std::find_if(owned_.begin(), owned_.end(), [&](const Memory& each) { return each.get() == data; });
    return found == owned_.end() ? nullptr : std::move(*found);
  }

  void index(std::size_t number, const Batch& batch) {
    if (!bags_[number].batch) bags_[number].index(batch, *this);
  }
  const Bags* all_bags() const { return bags_.data(); }

 private:
  std::vector<Bags> bags_;
  std::vector<Memory> owned_;
};

// One of a function's instructions.
struct Call {
  virtual ~Call() = default;
  virtual void run(Frame& frame) const = 0;
};

}  // namespace recexport
