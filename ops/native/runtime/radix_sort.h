// A stable sort of a row of numbers by their bytes, whose time does not depend on how well branches are predicted.
#pragma once

#include <limits>
#include <type_traits>
#include <utility>

#include "tensor.h"

namespace recexport {

template <class T>
struct Entry {
  T value;
  int64_t index;
};

// An unsigned integer in the order of the numbers. The two zeros are equal, and so are all NaNs, which are the largest.
template <class T>
auto sort_key(T value) {
  using Key = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  constexpr int kSignBit = 8 * sizeof(T) - 1;
  const Key bits = read<Key>(&value), sign = Key(1) << kSignBit, is_negative = -(bits >> kSignBit);
  if constexpr (std::is_integral_v<T>) return std::is_signed_v<T> ? bits ^ sign : bits;
  else return Key((sign + (((bits & ~sign) ^ is_negative) - is_negative)) | -Key(value != value));
}

// Returns false, with nothing sorted, if the row is so short that comparing is quicker. `spare` is as long as `sorted`.
template <class T>
bool radix_sort(const T* row, int64_t length, bool descending, Entry<T>* sorted, Entry<T>* spare) {
  using Key = decltype(sort_key(T()));
  constexpr int64_t kLeastForEachPass = 16;
  if (length < kLeastForEachPass) return false;
  const Key flipped = -Key(descending);
  Key least = std::numeric_limits<Key>::max(), most = 0;
  for (int64_t at = 0; at < length; ++at) {
    const Key key = sort_key(row[at]) ^ flipped;
    least = std::min(least, key), most = std::max(most, key);
  }
  const int passes = (71 - __builtin_clzll((most - least) | 1)) / 8;
  if (length < kLeastForEachPass * passes) return false;

  // Until the end, an entry's value has the bits of its key.
  Entry<T>*from = passes % 2 ? spare : sorted, *to = passes % 2 ? sorted : spare;
  std::uint32_t places[sizeof(Key)][256];
  std::memset(places, 0, passes * sizeof places[0]);
  for (int64_t at = 0; at < length; ++at) {
    const Key key = (sort_key(row[at]) ^ flipped) - least;
    std::memcpy(&from[at].value, &key, sizeof key), from[at].index = at;
    for (int pass = 0; pass < passes; ++pass) ++places[pass][key >> 8 * pass & 255];
  }
  for (int pass = 0; pass < passes; ++pass, std::swap(from, to)) {
    std::uint32_t total = 0;
    for (std::uint32_t& place : places[pass]) place = std::exchange(total, total + place);
    for (int64_t at = 0; at < length; ++at) {
      std::memcpy(to + places[pass][read<Key>(&from[at].value) >> 8 * pass & 255]++, from + at, sizeof *from);
    }
  }
  for (int64_t at = 0; at < length; ++at) sorted[at].value = row[sorted[at].index];
  return true;
}

}  // namespace recexport
