// Which samples of a variable batch have the same rows for a group of keys: the operator recexport::distinct_samples.
#pragma once

#include <unordered_map>

#include "frame.h"

namespace recexport {

struct DistinctSamples : Call {
  int64_t inverse;
  std::vector<int64_t> group;
  int64_t distinct;  // the [keys, classes] inverse indices of one sample from each class
  int64_t index;     // each sample's class

  DistinctSamples(const Fields& fields, const Scope& scope)
      : inverse(scope.value(fields["inverse"])), group(fields["keys"].numbers()),
        distinct(scope.value(fields["distinct"])), index(scope.value(fields["index"])) {}

  void run(Frame& frame) const override {
    const Tensor& given = frame.indices(inverse, 2);
    const int64_t keys = given.shape[0], samples = given.shape[1];
    if (std::any_of(group.begin(), group.end(), [&](int64_t key) { return key >= keys; }) || samples > INT32_MAX) {
      bad_input("the inverse indices have the wrong shape, ", shape_text(given));
    }
    auto* classes = static_cast<int64_t*>(frame.define(index, vector_of(RECEXPORT_INT64, samples)).data);
    with_indices(given, [&](auto* rows) {
      const int64_t count = number_classes(rows, samples, classes);
      using Index = std::decay_t<decltype(*rows)>;
      auto* to = static_cast<Index*>(frame.define(distinct, {nullptr, given.dtype, 2, {keys, count}}).data);
      for (int64_t sample = 0, seen = 0; seen < count; ++sample) {
        if (classes[sample] != seen) continue;
        for (int64_t key = 0; key < keys; ++key) to[key * count + seen] = rows[key * samples + sample];
        ++seen;
      }
    });
  }

 private:
  // Numbers them in the order in which they first appear, and returns their count.
  template <class Index>
  int64_t number_classes(const Index* all, int64_t samples, int64_t* classes) const {
    std::fill_n(classes, samples, 0);
    const Index* last = nullptr;
    int64_t count = samples > 0;
    for (int64_t key : group) {
      const Index* rows = all + key * samples;
      if (last && std::equal(rows, rows + samples, last)) continue;
      // Each key with other rows splits the classes so far. The lookup refuses a row that is out of range.
      std::unordered_map<std::uint64_t, int64_t> numbers;
      std::uint64_t previous = 0;
      for (int64_t sample = 0; sample < samples; ++sample) {
        const std::uint64_t row = std::min<std::uint64_t>(int64_t(rows[sample]), UINT32_MAX);
        const std::uint64_t pair = std::uint64_t(classes[sample]) << 32 | row;
        classes[sample] =
            sample && pair == previous ? classes[sample - 1] : numbers.emplace(pair, numbers.size()).first->second;
        previous = pair;
      }
      count = int64_t(numbers.size()), last = rows;
    }
    return count;
  }
};

}  // namespace recexport
