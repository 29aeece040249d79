// Runs a plan: checks the batch, and shares tiles of samples among threads. library.py calls the functions at the end.

#include <atomic>

#include "distinct.h"
#include "linear.h"
#include "lookup.h"
#include "pointwise.h"
#include "products.h"
#include "reductions.h"

namespace recexport {
namespace {

std::unique_ptr<Step> step_from(Text& text) {
  const std::string name = text.word();
  if (name == "map") return map_step(text);
  if (name == "pool") return std::make_unique<Pool>(text);
  if (name == "padded") return std::make_unique<Padded>(text);
  if (name == "rows") return std::make_unique<Rows>(text);
  if (name == "sequences") return std::make_unique<Sequences>(text);
  if (name == "lengths") return std::make_unique<Lengths>(text);
  if (name == "linear") return std::make_unique<Linear>(text);
  if (name == "matmul") return std::make_unique<Matmul>(text);
  if (name == "dot_pairs") return std::make_unique<DotPairs>(text);
  if (name == "gather_rows") return std::make_unique<GatherRows>(text);
  if (name == "pick") return std::make_unique<Pick>(text);
  if (name == "reduce") return std::make_unique<Reduce>(text);
  if (name == "softmax") return std::make_unique<Softmax>(text);
  throw std::invalid_argument(name);
}

// Work is counted in multiply-adds, of which a core does some tens in a nanosecond.
constexpr int64_t kWorkPerThread = 400'000, kWorkPerId = 400;

struct Plan {
  int64_t scratch_per_row, work_per_row;
  int64_t most_rows;   // in a tile, for its values to stay in cache
  int64_t least_rows;  // in a tile, for reading the weights once more to be worth a thread
  std::vector<Batch> batches;
  std::vector<std::unique_ptr<Step>> steps;

  explicit Plan(Text& text)
      : scratch_per_row(text.number()), work_per_row(text.number()), most_rows(text.number()),
        least_rows(text.number()), batches(text.parts<Batch>()) {
    for (int64_t count = text.number(); count > 0; --count) steps.push_back(step_from(text));
  }

  // The first two arguments are the number of rows and the most threads to use.
  bool run(const int64_t* arguments) const {
    static thread_local std::vector<Bags> indexed;
    if (indexed.size() < batches.size()) indexed.resize(batches.size());
    const int64_t rows = arguments[0];
    int64_t work = rows * work_per_row;
    for (std::size_t batch = 0; batch < batches.size(); ++batch) {
      indexed[batch].index(batches[batch], arguments);
      work += indexed[batch].count * kWorkPerId;
    }
    if (rows == 0) return true;

    const int64_t worthwhile = std::clamp<int64_t>(work / kWorkPerThread, 1, arguments[1]);
    const int64_t threads = std::clamp<int64_t>(rows / least_rows, 1, worthwhile);
    const int64_t tiles = std::min(rows, round_up(ceil_div(rows, most_rows), threads));
    const int64_t even = ceil_div(rows, tiles), capacity = tiles > 2 * threads && even > 24 ? round_up(even, 6) : even;
    const Tile shared{arguments, indexed.data(), nullptr, capacity, 0, rows, threads == 1 ? int(arguments[1]) : 1};
    std::atomic<int64_t> next{0};
    std::atomic<bool> failed{false};
    if (threads == 1) {
      take_tiles(shared, next, failed);
    } else {
      // All of torch's threads start, since libgomp ends those that a smaller team leaves out.
      std::atomic<int64_t> joined{0};
#pragma omp parallel num_threads(int(arguments[1]))
      if (joined++ < threads) take_tiles(shared, next, failed);
    }
    return !failed;
  }

  void take_tiles(Tile tile, std::atomic<int64_t>& next, std::atomic<bool>& failed) const noexcept {
    static thread_local Reusable<float> scratch;
    const int64_t rows = tile.rows;
    try {
      tile.scratch = scratch.with_room_for(scratch_per_row * tile.capacity);
      while (!failed && (tile.first = next.fetch_add(tile.capacity)) < rows) {
        tile.rows = std::min(tile.capacity, rows - tile.first);
        for (const auto& step : steps) step->run(tile);
      }
    } catch (...) {
      failed = true;
    }
  }
};

}  // namespace
}  // namespace recexport

using namespace recexport;
#define EXPORTED extern "C" __attribute__((visibility("default")))

EXPORTED int recexport_lanes() { return kLanes; }
EXPORTED int recexport_panel_width() { return kPanelWidth; }

EXPORTED void* recexport_create(const char* words) {
  try {
    Text text(words);
    return new Plan(text);
  } catch (...) {
    return nullptr;
  }
}

EXPORTED void recexport_destroy(void* plan) { delete static_cast<Plan*>(plan); }

// Returns whether the results are written. If not, the batch was refused or memory ran out.
EXPORTED bool recexport_run(const void* plan, const int64_t* arguments) {
  try {
    return static_cast<const Plan*>(plan)->run(arguments);
  } catch (...) {
    return false;
  }
}

// The arguments: bytes of an index, keys, samples, the addresses of inverse, index and distinct, and the group.
EXPORTED int64_t recexport_distinct(const int64_t* arguments, int64_t group_size) {
  const auto with = [&](auto zero) {
    using T = decltype(zero);
    return distinct_samples(reinterpret_cast<const T*>(arguments[3]), arguments[1], arguments[2], arguments + 6,
                            group_size, reinterpret_cast<int64_t*>(arguments[4]), reinterpret_cast<T*>(arguments[5]));
  };
  try {
    return arguments[0] == 8 ? with(int64_t{}) : with(std::int32_t{});
  } catch (...) {
    return -1;
  }
}
