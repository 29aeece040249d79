// Which samples of a variable batch have the same rows for a group of keys.
#pragma once

#include <unordered_map>

#include "vector.h"

namespace recexport {

// Numbers the distinct samples in `index`, writes their [keys, count] inverse indices, and returns the count.
template <class T>
int64_t distinct_samples(const T* inverse, int64_t keys, int64_t samples, const int64_t* group, int64_t group_size,
                         int64_t* index, T* distinct) {
  std::fill_n(index, samples, 0);
  const T* last = nullptr;
  int64_t count = samples > 0;
  for (int64_t member = 0; member < group_size; ++member) {
    const T* rows = inverse + group[member] * samples;
    if (last && std::equal(rows, rows + samples, last)) continue;
    // Each key with other rows splits the classes so far. A row beyond 32 bits is refused here.
    std::unordered_map<std::uint64_t, int64_t> numbers;
    std::uint64_t previous = 0;
    for (int64_t sample = 0; sample < samples; ++sample) {
      if (rows[sample] < 0 || int64_t(rows[sample]) > INT32_MAX) return -1;
      const std::uint64_t pair = std::uint64_t(index[sample]) << 32 | std::uint64_t(rows[sample]);
      index[sample] =
          sample && pair == previous ? index[sample - 1] : numbers.emplace(pair, numbers.size()).first->second;
      previous = pair;
    }
    count = int64_t(numbers.size()), last = rows;
  }
  // Classes are numbered in the order in which they first appear.
  for (int64_t sample = 0, seen = 0; seen < count; ++sample) {
    if (index[sample] != seen) continue;
    for (int64_t key = 0; key < keys; ++key) distinct[key * count + seen] = inverse[key * samples + sample];
    ++seen;
  }
  return count;
}

}  // namespace recexport
