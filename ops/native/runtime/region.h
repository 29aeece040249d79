// Steps over the same rows, which threads run tile by tile.
#pragma once

#include "step.h"

namespace recexport {

class Region : public Call {
 public:
  Region(const Fields& fields, Scope& scope);
  void run(Frame& frame) const override;

 private:
  int64_t count_rows(const Frame& frame) const;
  void run_tiles(Tile whole, int64_t work, double* seconds) const;

  // The row count is a value's dimension over `per_row`, or else the number of one key's ids, or else 1.
  int64_t value_ = -1, dim_ = 0, per_row_ = 1, batch_ = -1, key_ = 0;
  std::vector<Buffer> buffers_;
  std::vector<std::pair<std::size_t, std::shared_ptr<const Batch>>> batches_;
  std::vector<std::unique_ptr<Step>> steps_;
  int64_t scratch_per_row_ = 0, work_per_row_;
  std::size_t first_timer_;
  int64_t most_rows_;   // in a tile, for its values to stay in cache
  int64_t least_rows_;  // in a tile, for reading the weights once more to be worth a thread
};

}  // namespace recexport
