#include "region.h"

#include <unistd.h>

#include <numeric>
#include <set>
#include <utility>

#include "tasks.h"

namespace recexport {
namespace {

int64_t l2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes > 0) return std::clamp<int64_t>(bytes, 256 << 10, 1 << 20);
#endif
  return 1 << 20;
}

// The type and shape of an input's or an output's value.
Tensor shape_for(const Buffer& buffer, int64_t rows) {
  Tensor whole = buffer.like;
  if (buffer.dim >= 0) whole.shape[buffer.dim] *= rows;
  return whole;
}

// How many blocks of each row lie apart from each other in the value.
int64_t blocks_of(const Buffer& buffer) {
  return buffer.dim < 0 ? 1 : size_of(buffer.like, 0, buffer.dim) * (buffer.like.shape[buffer.dim] / buffer.inner);
}

bool is_as_steps_want(const Buffer& buffer) { return buffer.like.dtype == RECEXPORT_FLOAT32 && blocks_of(buffer) == 1; }

void transpose_floats(const float* __restrict from, float* __restrict to, int64_t rows, int64_t columns) {
  constexpr int64_t kStrip = 16;  // a cache line of the result
  for (int64_t first = 0; first < rows; first += kStrip) {
    const int64_t end = std::min(rows, first + kStrip);
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = first; row < end; ++row) to[column * rows + row] = from[row * columns + column];
    }
  }
}

// Copies between a value, which is [blocks, rows, block], and its floats, which are [rows, blocks, block].
void exchange(const Buffer& buffer, const Tensor& value, float* floats, int64_t rows) {
  const int64_t blocks = blocks_of(buffer), runs = blocks == 1 ? 1 : rows, length = elements(value) / blocks / runs;
  if (value.dtype == RECEXPORT_FLOAT32 && length == 1) {  // the rows are the value's columns
    float* const there = static_cast<float*>(value.data);
    if (buffer.space == Buffer::input) return transpose_floats(there, floats, blocks, rows);
    return transpose_floats(floats, there, rows, blocks);
  }
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t run = 0; run < runs; ++run) {
      char* there = static_cast<char*>(value.data) + (block * runs + run) * length * element_size(value.dtype);
      float* here = floats + (run * blocks + block) * length;
      if (buffer.space == Buffer::input) convert(there, value.dtype, here, RECEXPORT_FLOAT32, length);
      else convert(here, RECEXPORT_FLOAT32, there, value.dtype, length);
    }
  }
}

float* floats_for(const Buffer& buffer, Frame& frame, int64_t rows) {
  const bool is_input = buffer.space == Buffer::input;
  if (buffer.dim < 0 && !is_input && rows != 1) damaged("a region of many rows has a result of one");
  if (!is_input && rows * buffer.size > kMostElements) {
    bad_input("a result would hold ", rows * buffer.size, " elements, over the limit of ", kMostElements);
  }
  const Tensor like = shape_for(buffer, rows);
  const Tensor& value = is_input ? frame.at(buffer.value) : frame.define(buffer.value, like);
  if (value.dtype != like.dtype || !same_shape(value, like)) {
    bad_shapes("it gives ", type_text(value), " for ", type_text(like));
  }
  if (is_as_steps_want(buffer)) return static_cast<float*>(value.data);
  auto* floats = static_cast<float*>(frame.temporary(vector_of(RECEXPORT_FLOAT32, elements(value))).data);
  if (is_input && rows) exchange(buffer, value, floats, rows);
  return floats;
}

}  // namespace

Region::Region(const Fields& fields, Scope& scope) : work_per_row_(fields["work_per_row"].number()) {
  for (const Fields& each : fields["buffers"].list()) {
    const Buffer& buffer = buffers_.emplace_back(each, scope);
    if (buffer.space == Buffer::scratch) scratch_per_row_ = std::max(scratch_per_row_, buffer.place + buffer.size);
  }
  StepScope for_steps{scope, buffers_, {}};
  if (fields.has("rows")) {
    const Fields rows = fields["rows"];
    if (rows.has("batch")) {
      batch_ = for_steps.batch(rows["batch"]), key_ = for_steps.key(batch_, rows["key"]);
    } else {
      value_ = scope.value(rows["value"]), dim_ = rows["dim"].index(RECEXPORT_MAX_RANK);
      per_row_ = rows["per_row"].number(1);
    }
  }
  for (const Fields& each : fields["steps"].list()) steps_.push_back(kernels().step_from(each, for_steps));
  for (std::size_t batch : std::set<std::size_t>(for_steps.batches.begin(), for_steps.batches.end())) {
    batches_.emplace_back(batch, scope.batches[batch]);
  }

  first_timer_ = std::exchange(scope.timers, scope.timers + steps_.size());

  // A tile's values should fit half of a core's L2 cache, but large weights want many rows for each reading, until the
  // values outweigh them.
  const int64_t row_bytes = 4 * scratch_per_row_ + 1;
  const int64_t for_weights = std::clamp<int64_t>(for_steps.weight_bytes / row_bytes / 6 * 6, 6, 48);
  most_rows_ =
      std::clamp<int64_t>(l2_cache_bytes() / 2 / row_bytes, for_steps.weight_bytes > 256 << 10 ? for_weights : 1, 192);
  most_rows_ = std::clamp<int64_t>((16 << 20) / row_bytes, 1, most_rows_);
  least_rows_ = for_steps.weight_bytes * 2 > work_per_row_ ? 4 : 1;
}

int64_t Region::count_rows(const Frame& frame) const {
  if (batch_ >= 0) return frame.all_bags()[batch_].ids_of(key_);
  if (value_ < 0) return 1;
  const Tensor& value = frame.at(value_);
  if (dim_ >= value.rank) bad_shapes("it gives ", type_text(value));
  return value.shape[dim_] / per_row_;
}

void Region::run(Frame& frame) const {
  for (const auto& [number, batch] : batches_) frame.index(number, *batch);
  const int64_t rows = count_rows(frame);
  if (rows > INT32_MAX) bad_input("the batch has ", rows, " rows, over the limit of ", INT32_MAX);
  int64_t work_on_ids = 0;
  for (const auto& step : steps_) work_on_ids = std::max(work_on_ids, step->prepare(frame, rows));

  static thread_local Reusable<float*> memory;
  float** addresses = memory.with_room_for(buffers_.size());
  for (const auto space : {Buffer::input, Buffer::output}) {
    for (std::size_t at = 0; at < buffers_.size(); ++at) {
      if (buffers_[at].space == space) addresses[at] = floats_for(buffers_[at], frame, rows);
    }
  }
  if (rows == 0) return;
  const int64_t work = rows * std::min(work_per_row_, kMostElements) + work_on_ids;
  run_tiles({addresses, frame.values.data(), frame.all_bags(), nullptr, 0, 0, rows, frame.team}, work, frame.seconds);
  for (std::size_t at = 0; at < buffers_.size(); ++at) {
    const Buffer& buffer = buffers_[at];
    if (buffer.space == Buffer::output && !is_as_steps_want(buffer)) {
      exchange(buffer, frame.values[buffer.value], addresses[at], rows);
    }
  }
}

void Region::run_tiles(Tile whole, int64_t work, double* seconds) const {
  const int64_t rows = whole.rows;
  const Team team = whole.team;
  const int64_t threads = std::clamp<int64_t>(rows / least_rows_, 1, threads_for(team, work));
  const int64_t tiles = std::min(rows, round_up(ceil_div(rows, most_rows_), threads)), even = ceil_div(rows, tiles);
  whole.capacity = tiles > 2 * threads && even > 24 ? round_up(even, 6) : even;
  if (threads > 1) whole.team = {};

  const int64_t count = ceil_div(rows, whole.capacity), steps = steps_.size();
  std::vector<double> spent(seconds ? count * steps : 0);
  const double start = seconds ? now() : 0;
  run_tasks(team, int(threads), count, [&] {
    static thread_local Reusable<float> memory;
    return [&, scratch = memory.with_room_for(scratch_per_row_ * whole.capacity)](int64_t number) {
      Tile tile = whole;
      tile.scratch = scratch, tile.first = number * tile.capacity;
      tile.rows = std::min(tile.capacity, rows - tile.first);
      for (int64_t at = 0; at < steps; ++at) {
        const double before = seconds ? now() : 0;
        steps_[at]->run(tile);
        if (seconds) spent[number * steps + at] = now() - before;
      }
    };
  });
  if (!seconds) return;
  // The steps share the region's time as they shared its threads'.
  const double scale = (now() - start) / std::accumulate(spent.begin(), spent.end(), 1e-12);
  for (std::size_t at = 0; at < spent.size(); ++at) seconds[first_timer_ + at % steps] += spent[at] * scale;
}

}  // namespace recexport
