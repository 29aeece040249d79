// A function of a plan: calls in order, from some values to others. A whole program is one.
#pragma once

#include "frame.h"

namespace recexport {

class Function {
 public:
  Function(const Fields& fields, Constants& constants);

  std::size_t input_count() const { return input_count_; }
  std::size_t output_count() const { return outputs_.size(); }

  // Readies a frame, whose first values the caller then sets to the inputs.
  void start(Frame& frame) const { frame.start(value_count_, batch_count_); }
  // `outputs` are as recexport_run takes them.
  void run(Frame& frame, Tensor* outputs) const;

 private:
  std::size_t value_count_, input_count_, batch_count_;
  std::vector<std::unique_ptr<Call>> calls_;
  std::vector<int64_t> outputs_;
};

}  // namespace recexport
