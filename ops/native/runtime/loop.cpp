// torch's `while_loop`, `scan` and `map`.
#include <utility>

#include "calls.h"
#include "function.h"
#include "strided.h"

namespace recexport {
namespace {

// So that a request whose condition never turns false does not keep its thread for ever.
constexpr int64_t kMostIterations = 1 << 24;

class Loop : public Call {
 public:
  Loop(const Fields& fields, Scope& scope) : holds_(fields["holds"], scope) {
    for (const Fields& each : fields["carried"].list()) {
      carried_.push_back({scope.value(each["value"]), scope.value(each["first"]), scope.value(each["next"])});
    }
    for (const Fields& each : fields["stacked"].list()) stacked_.push_back({{each, scope}, scope.value(each["part"])});
    for (const Fields& each : fields["locals"].list()) locals_.push_back(scope.value(each));
    std::sort(locals_.begin(), locals_.end());
    fields.require(std::adjacent_find(locals_.begin(), locals_.end()) == locals_.end(), "frees a value twice");
    for (const Carried& each : carried_) fields.require(!is_local(each.value), "does not keep its state");
    for (const Stacked& each : stacked_) {
      fields.require(!is_local(each.result.value) && each.result.rank() > 0, "does not keep its results");
    }
    fields.require(++scope.depth <= 32, "is nested too deeply");
    // A jagged batch is checked once for each request, and a loop's values change, so the body may name none.
    auto batches = std::exchange(scope.batches, {});
    body_ = Calls(fields["then"], scope);
    scope.batches = std::move(batches), --scope.depth;
  }

  void run(Frame& frame) const override {
    // Otherwise the body could free an input or an outer loop's state, and put a weight in its place to be written.
    for (int64_t value : locals_) {
      if (frame.values[value].rank >= 0) damaged("a loop of the plan frees value ", value, ", which is not its own");
    }
    for (const Carried& each : carried_) {
      const Tensor first = frame.at(each.first);
      copy(first, frame.define(each.value, first));
    }
    for (const Stacked& each : stacked_) frame.define(each.result.value, each.result.like(frame));
    int64_t iteration = 0;
    for (; holds_(frame); ++iteration) {
      if (iteration == kMostIterations) bad_input("a loop of the model has not ended after ", iteration, " iterations");
      body_.run(frame);
      for (const Stacked& each : stacked_) copy(frame.at(each.part), row_of(frame.at(each.result.value), iteration));
      for (const Carried& each : carried_) copy(frame.at(each.next), frame.at(each.value));
      frame.forget(locals_);
      for (int64_t value : locals_) frame.values[value].rank = -1;
    }
    for (const Stacked& each : stacked_) {
      if (frame.at(each.result.value).shape[0] != iteration) damaged("a loop of the plan ends too early");
    }
  }

 private:
  struct Carried {
    int64_t value, first, next;
  };
  struct Stacked {
    Result result;
    int64_t part;
  };

  bool is_local(int64_t value) const { return std::binary_search(locals_.begin(), locals_.end(), value); }

  static void copy(const Tensor& from, const Tensor& to) {
    if (from.dtype != to.dtype || !same_shape(from, to)) {
      bad_shapes("a loop gives ", type_text(from), " for ", type_text(to));
    }
    if (elements(from)) std::memmove(to.data, from.data, bytes_of(from));
  }

  static Tensor row_of(const Tensor& whole, int64_t at) {
    if (at >= whole.shape[0]) damaged("a loop of the plan ends too late");
    Tensor row{nullptr, whole.dtype, whole.rank - 1, {}};
    std::copy_n(whole.shape + 1, row.rank, row.shape);
    row.data = static_cast<char*>(whole.data) + at * bytes_of(row);
    return row;
  }

  Expression holds_;
  std::vector<Carried> carried_;
  std::vector<Stacked> stacked_;
  std::vector<int64_t> locals_;
  Calls body_;
};

}  // namespace

DEFINE_CALL(loop, Loop)

}  // namespace recexport
