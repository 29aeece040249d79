// A function of a plan: calls in order, from some values to others. A whole program is one.
#pragma once

#include <functional>

#include "frame.h"

namespace recexport {

// Calls in order. After each, the values that no later one names are forgotten.
class Calls {
 public:
  Calls() = default;
  Calls(const Fields& list, Scope& scope);
  // `scope` has read all of the function.
  void find_lifetimes(const Scope& scope);
  void run(Frame& frame) const;
  // Only the checks on sizes that come first, which hold the schema's.
  void run_checks(Frame& frame) const;

 private:
  struct Entry {
    std::unique_ptr<Call> call;
    std::size_t timer;
    std::vector<int64_t> dead;
  };
  std::vector<Entry> entries_;
  bool is_branch_ = false;
};

class Function {
 public:
  Function(const Fields& fields, Constants& constants);

  std::size_t input_count() const { return input_count_; }
  std::size_t output_count() const { return outputs_.size(); }
  std::size_t timer_count() const { return timer_count_; }

  // Readies a frame, whose first values the caller then sets to the inputs.
  void start(Frame& frame) const { frame.start(value_count_, batch_count_); }
  void check_sizes(Frame& frame) const { calls_.run_checks(frame); }
  // `outputs` are as recexport_run takes them. `confirm` comes after the last read of a weight, and may still throw.
  void run(Frame& frame, Tensor* outputs, const std::function<void()>& confirm) const;

 private:
  std::size_t value_count_, input_count_, batch_count_, timer_count_;
  Calls calls_;
  std::vector<int64_t> outputs_;
  std::vector<int64_t> origins_;  // for each output, the value to compute in the caller's memory
};

}  // namespace recexport
