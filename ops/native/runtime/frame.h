// One call of a function: its values, and the memory that it has allocated.
#pragma once

#include <chrono>
#include <map>

#include "arena.h"
#include "batch.h"
#include "constants.h"
#include "threads.h"

namespace recexport {

// What the parts of a function may refer to, as they are read.
struct Scope {
  Constants& constants;
  std::size_t value_count, input_count;
  std::vector<std::shared_ptr<const Batch>> batches;

  std::size_t call = 0;  // the number of the one that is being read
  // For each value, the last call that names it.
  mutable std::vector<std::size_t> last_calls = std::vector<std::size_t>(value_count);
  // For a value that is always all of another's bytes, the one that a call computes.
  std::map<int64_t, int64_t> origins = {};
  std::size_t timers = 0;  // one for each step, and for each other call
  int depth = 0;           // of branches

  int64_t value(const Fields& index) const {
    const std::size_t number = index.index(value_count);
    last_calls[number] = std::max(last_calls[number], call);
    return int64_t(number);
  }
  int64_t origin_of(int64_t value) const { return origins.count(value) ? origins.at(value) : value; }
};

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Frame {
  std::vector<Tensor> values;        // one that is not yet computed has rank -1
  std::vector<Tensor> destinations;  // the caller's memory for a value, where it has data
  Team team;
  double* seconds = nullptr;  // if the call is timed, a sum for each timer

  // A frame keeps its vectors from call to call.
  void start(std::size_t value_count, std::size_t batch_count) {
    values.assign(value_count, Tensor{nullptr, 0, -1, {}}), destinations.assign(value_count, Tensor{});
    if (bags_.size() < batch_count) bags_.resize(batch_count);
    for (Bags& bags : bags_) bags.batch = nullptr;
  }
  void finish() { arena_.finish(), temporaries_.clear(); }

  const Tensor& at(int64_t value) const {
    if (values[value].rank < 0) damaged("the plan reads value ", value, " before it is computed");
    return values[value];
  }

  // A value that must be int32 or int64, of this rank unless that is -1.
  const Tensor& indices(int64_t value, int rank = -1) const {
    const Tensor& found = at(value);
    if (!is_index(found.dtype) || (rank >= 0 && found.rank != rank)) {
      bad_shapes("it gives ", type_text(found), " for indices");
    }
    return found;
  }

  // Memory of this type and shape, until `forget`.
  Tensor temporary(Tensor like) {
    like.data = temporaries_.emplace_back(arena_.take(bytes_of(like)));
    return like;
  }
  // Makes the temporaries so far last as long as the call.
  void keep_temporaries() { temporaries_.clear(); }

  // Lets the memory of these values, and of the temporaries, be used again. Their shapes stay.
  void forget(const std::vector<int64_t>& dead) {
    for (int64_t value : dead) {
      if (values[value].rank >= 0) arena_.hold(values[value].data, -1);
    }
    for (; !temporaries_.empty(); temporaries_.pop_back()) arena_.hold(temporaries_.back(), -1);
  }

  // Defines a value, in the caller's memory if that fits, and returns it for writing.
  const Tensor& define(int64_t value, const Tensor& like) {
    if (values[value].rank >= 0) damaged("the plan computes value ", value, " twice");
    const Tensor& given = destinations[value];
    const bool fits = given.data && given.dtype == like.dtype && elements(given) == elements(like);
    void* const data = fits ? given.data : arena_.take(bytes_of(like));
    values[value] = like, values[value].data = data;
    return values[value];
  }

  // Defines a value as memory that is there already.
  void alias(int64_t value, const Tensor& like, const void* data) {
    if (values[value].rank >= 0) damaged("the plan computes value ", value, " twice");
    values[value] = like, values[value].data = const_cast<void*>(data), arena_.hold(data, 1);
  }

  // Takes over memory that `define` allocated. It is null for any other.
  Memory release(const void* data) { return arena_.release(data); }

  void index(std::size_t number, const Batch& batch) {
    if (!bags_[number].batch) bags_[number].index(batch, *this);
  }
  const Bags* all_bags() const { return bags_.data(); }

 private:
  std::vector<Bags> bags_;
  Arena arena_;
  std::vector<void*> temporaries_;
};

// One of a function's instructions.
struct Call {
  virtual ~Call() = default;
  virtual void run(Frame& frame) const = 0;
};

}  // namespace recexport
