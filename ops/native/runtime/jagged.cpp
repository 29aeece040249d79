// Moving rows between jagged and padded tensors, and numbering the rows that a mask keeps.
#include <array>

#include "calls.h"
#include "strided.h"

namespace recexport {
namespace {

// The bytes in each entry of a tensor's first `dims` dimensions.
int64_t row_bytes(const Tensor& tensor, int dims) {
  if (tensor.rank < dims) damaged("the plan takes rows of ", type_text(tensor));
  return size_of(tensor, dims, tensor.rank) * element_size(tensor.dtype);
}

void require_same_rows(const Tensor& a, int a_dims, const Tensor& b, int b_dims) {
  if (a.dtype != b.dtype || row_bytes(a, a_dims) != row_bytes(b, b_dims)) {
    bad_shapes("it moves rows from ", type_text(a), " to ", type_text(b));
  }
}

// One element, which stands where there is no row.
class Filler {
 public:
  Filler(const Fields& constant, Scope& scope, int dtype) {
    const Tensor& given = scope.constants.to_copy(constant).tensor;
    constant.require(elements(given) == 1, "is not one element");
    for (int64_t at = 0; at < kBytes; at += element_size(dtype))
      convert(given.data, given.dtype, bytes_ + at, dtype, 1);
  }

  void write(char* to, int64_t bytes) const {
    const auto pattern = read<std::array<char, kBytes>>(bytes_);
    int64_t at = 0;
    for (; at + kBytes <= bytes; at += kBytes) std::memcpy(to + at, &pattern, kBytes);
    if (at < bytes) std::memcpy(to + at, &pattern, bytes - at);
  }

 private:
  static constexpr int64_t kBytes = 16;  // of the widest element
  alignas(8) char bytes_[kBytes];
};

// From [values, ...] to [runs, width, ...], or back. Runs lie between offsets.
template <bool pads>
struct Padding : Call {
  Result result;
  int64_t source, offsets;
  Filler filler;

  Padding(const Fields& fields, Scope& scope)
      : result(fields, scope), source(scope.value(fields["source"])), offsets(scope.value(fields["offsets"])),
        filler(fields["filler"], scope, result.dtype) {}

  void run(Frame& frame) const override {
    const Tensor &from = frame.at(source), &bounds = frame.indices(offsets, 1), like = result.like(frame);
    require_same_rows(from, 2 - pads, like, 1 + pads);
    const Tensor& to = frame.define(result.value, like);
    const Tensor &jagged = pads ? from : to, &padded = pads ? to : from;
    const int64_t runs = padded.shape[0], width = padded.shape[1], pitch = row_bytes(jagged, 1);
    if (bounds.shape[0] != runs + 1) bad_input("there are ", bounds.shape[0], " offsets for ", runs, " runs");
    for (int64_t at = 0, last = 0; at <= runs; last = index_at(bounds, at++)) {
      if (const int64_t offset = index_at(bounds, at); offset < last || offset > jagged.shape[0]) {
        bad_input("offset ", offset, " at position ", at, " falls, or is outside [0, ", jagged.shape[0], "]");
      }
    }
    if (!pads || !elements(from)) filler.write(static_cast<char*>(to.data), bytes_of(to));
    for (int64_t run = 0; run < runs && elements(from); ++run) {
      const int64_t start = index_at(bounds, run), count = std::min(index_at(bounds, run + 1) - start, width);
      char *own = static_cast<char*>(jagged.data) + start * pitch,
           *row = static_cast<char*>(padded.data) + run * width * pitch;
      std::memcpy(pads ? row : own, pads ? own : row, count * pitch);
      if (pads) filler.write(row + count * pitch, (width - count) * pitch);
    }
  }
};

// A row of the source for each index, and the filler for a negative one.
struct TakeRows : Call {
  Result result;
  int64_t source, index;
  Filler filler;

  TakeRows(const Fields& fields, Scope& scope)
      : result(fields, scope), source(scope.value(fields["source"])), index(scope.value(fields["index"])),
        filler(fields["filler"], scope, result.dtype) {}

  void run(Frame& frame) const override {
    const Tensor &from = frame.at(source), &rows = frame.indices(index), like = result.like(frame);
    require_same_rows(from, 1, like, rows.rank);
    if (!std::equal(rows.shape, rows.shape + rows.rank, like.shape)) damaged("the plan takes other rows than it says");
    const int64_t pitch = row_bytes(from, 1);
    char* to = static_cast<char*>(frame.define(result.value, like).data);
    for (int64_t at = 0, count = pitch ? elements(rows) : 0; at < count; ++at, to += pitch) {
      const int64_t row = index_at(rows, at);
      if (row < 0) filler.write(to, pitch);
      else copy_bytes(to, static_cast<char*>(from.data) + checked_index(row, from.shape[0], false) * pitch, pitch);
    }
  }
};

// A mask that is true at each index that is not negative.
struct Mark : Call {
  Result result;
  int64_t index;

  Mark(const Fields& fields, Scope& scope) : result(fields, scope), index(scope.value(fields["index"])) {
    fields.require(result.dtype == RECEXPORT_BOOL, "is no mask");
  }

  void run(Frame& frame) const override {
    const Tensor &places = frame.indices(index), &mask = frame.define(result.value, result.like(frame));
    const int64_t size = elements(mask);
    char* const to = static_cast<char*>(std::memset(mask.data, 0, size));
    for (int64_t at = 0, count = elements(places); at < count; ++at) {
      if (const int64_t place = index_at(places, at); place >= 0) to[checked_index(place, size, false)] = 1;
    }
  }
};

// The places where a mask is true, and for each place of the mask, its number among those or -1.
struct Compact : Call {
  int64_t source, places, numbers;

  Compact(const Fields& fields, Scope& scope)
      : source(scope.value(fields["source"])), places(scope.value(fields["places"])),
        numbers(fields.has("numbers") ? scope.value(fields["numbers"]) : -1) {}

  void run(Frame& frame) const override {
    const Tensor& mask = frame.at(source);
    if (mask.dtype != RECEXPORT_BOOL) damaged("the plan compacts ", type_text(mask));
    const auto* const kept = static_cast<const std::uint8_t*>(mask.data);
    const int64_t size = elements(mask), count = size - std::count(kept, kept + size, 0);
    auto* const found = static_cast<int64_t*>(frame.define(places, vector_of(RECEXPORT_INT64, count)).data);
    for (int64_t at = 0, next = 0; next < count && at < size; ++at) found[next] = at, next += kept[at] != 0;
    if (numbers < 0) return;
    auto* const to = static_cast<int64_t*>(frame.define(numbers, vector_of(RECEXPORT_INT64, size)).data);
    std::fill_n(to, size, -1);
    for (int64_t at = 0; at < count; ++at) to[found[at]] = at;
  }
};

// One run after another: each has its count of numbers, from its start on and `step` apart.
struct Runs : Call {
  int64_t starts, counts, step, value;

  Runs(const Fields& fields, Scope& scope)
      : starts(scope.value(fields["starts"])), counts(scope.value(fields["counts"])), step(fields["step"].number(0, 1)),
        value(scope.value(fields["value"])) {}

  void run(Frame& frame) const override {
    const Tensor &firsts = frame.indices(starts, 1), &lengths = frame.indices(counts, 1);
    if (!same_shape(firsts, lengths)) damaged("the plan has a run without a start");
    int64_t total = 0;
    for (int64_t run = 0; run < lengths.shape[0]; ++run) {
      if (index_at(lengths, run) < 0)
        bad_input("length ", index_at(lengths, run), " at position ", run, " is negative");
      total = std::min(total + std::min(index_at(lengths, run), kLargest), kLargest);
    }
    auto* to = static_cast<std::uint64_t*>(frame.define(value, bounded(vector_of(RECEXPORT_INT64, total))).data);
    for (int64_t run = 0; run < lengths.shape[0]; ++run) {
      const std::uint64_t first = index_at(firsts, run);
      for (int64_t at = 0, count = index_at(lengths, run); at < count; ++at) *to++ = first + at * step;
    }
  }
};

// Refuses a batch whose lengths do not cut its ids into bags.
struct CheckBatch : Call {
  std::size_t number;
  std::shared_ptr<const Batch> batch;

  CheckBatch(const Fields& fields, Scope& scope)
      : number(fields["batch"].index(scope.batches.size())), batch(scope.batches[number]) {}

  void run(Frame& frame) const override { frame.index(number, *batch); }
};

}  // namespace

DEFINE_CALL(check_batch, CheckBatch)
DEFINE_CALL(pad, Padding<true>)
DEFINE_CALL(unpad, Padding<false>)
DEFINE_CALL(take_rows, TakeRows)
DEFINE_CALL(mark, Mark)
DEFINE_CALL(compact, Compact)
DEFINE_CALL(runs, Runs)

}  // namespace recexport
