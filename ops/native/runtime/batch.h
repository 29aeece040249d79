// A jagged batch, checked and indexed once for each call, before any step reads it.
#pragma once

#include "table.h"

namespace recexport {

struct Frame;
struct Scope;

// Lengths take part in arithmetic as floats, where they must be exact.
constexpr int64_t kLongestBag = 1 << 22;

// Which of a function's values hold a batch. Only a variable batch has the last two, and -1 stands for none.
struct Batch {
  std::vector<std::string> keys;
  int64_t ids, lengths, strides, inverse;
  bool has_all_samples;  // and not just the distinct ones, whose numbers mean nothing to the caller
  // Keys whose ids must all be in a table, even those that no step reads: cut off, or in a bag of no sample.
  std::vector<std::pair<int64_t, std::shared_ptr<const Table>>> checked;

  Batch(const Fields& fields, Scope& scope);
};

// The first position of a value outside [0, limit), or -1.
int64_t first_outside(const Tensor& tensor, int64_t first, int64_t count, int64_t limit);

// Key k has the bags from first_bag[k] to first_bag[k + 1]. Without strides, each key has as many.
void find_first_bags(const std::vector<std::string>& keys, const Tensor* strides, int64_t bags, int64_t* first_bag);
// Key k has the ids from first_id[k] to first_id[k + 1]. Refuses lengths that do not cut `count` ids into bags.
void find_first_ids(const std::vector<std::string>& keys, const int64_t* first_bag, const Tensor& lengths,
                    int64_t count, int64_t* first_id);

struct Bags {
  const Batch* batch = nullptr;  // null until it is indexed
  Tensor ids{}, inverse{};
  bool is_variable = false;
  int64_t count = 0;
  int64_t samples = 0;               // or -1 where there are strides and no inverse indices
  int64_t* first_bag = nullptr;      // of each key, and then the number of bags
  std::uint32_t* offsets = nullptr;  // of each bag, and then the number of ids

  void index(const Batch& of, const Frame& frame);

  int64_t first_id(int64_t key) const { return offsets[first_bag[key]]; }
  int64_t ids_of(int64_t key) const { return first_id(key + 1) - first_id(key); }

  // The offsets at which one sample's bag starts and ends.
  ALWAYS_INLINE const std::uint32_t* bag(int64_t key, int64_t sample) const {
    return offsets + first_bag[key] + (is_variable ? index_at(inverse, key * samples + sample) : sample);
  }

  // `position` counts among all of the batch's ids.
  [[noreturn]] void refuse_id(const Table& table, int64_t key, int64_t position) const;

 private:
  void index_bags(const Tensor& lengths);
  void check_inverse() const;

  Reusable<int64_t> key_memory_;
  Reusable<std::uint32_t> bag_memory_;
};

}  // namespace recexport
