// The k items with the largest dot product, for each row, without storing the scores.
//
// Items are first scored in int8, which reads a quarter of the memory. The error of such a score has a bound, so the
// few items that could be among the best are known, and only those are scored in float32. The result is exact.
#pragma once

#include "layer.h"
#include "tasks.h"
#include "tokens.h"

namespace recexport {
namespace {

class Retrieval : public Call {
 public:
  Retrieval(const Fields& fields, Scope& scope)
      : items_(scope.constants.to_copy(fields["weight"])), source_(fields["source"], scope),
        values_(scope.value(fields["values"])), indices_(scope.value(fields["indices"])) {
    const Tensor& matrix = items_.tensor;
    fields.require(matrix.dtype == RECEXPORT_FLOAT32 && matrix.rank == 2 && elements(matrix), "has no matrix of floats");
    count_ = matrix.shape[0], depth_ = matrix.shape[1], k_ = fields["k"].number(1, count_);
    fields.require(depth_ <= 1 << 14, "is too deep");
    if (fields.has("bias")) {
      bias_ = scope.constants.floats(fields["bias"]);
      fields.require(elements(bias_.tensor) == count_, "has a bias of another size");
    }
    find_mean();
    for (int64_t first = 0; first < count_; first += kChunk) add_chunk(first);
  }

  void run(Frame& frame) const override {
    const Tensor& source = frame.at(source_.value);
    const int64_t rows = source.rank ? source.shape[0] : 0;
    const TokenRows from(source_, rows, depth_, frame);
    auto* const values = static_cast<float*>(frame.define(values_, bounded({nullptr, RECEXPORT_FLOAT32, 2, {rows, k_}})).data);
    auto* const indices = static_cast<int64_t*>(frame.define(indices_, {nullptr, RECEXPORT_INT64, 2, {rows, k_}}).data);
    const int threads = threads_for(frame.team, double(std::max<int64_t>(rows, 4)) * double(count_ * depth_) / 2);
    for (int64_t start = 0; start < rows; start += kMostRows * threads) {
      // Threads share the rows if there are enough of them, and else the items.
      const int64_t some = std::min(rows - start, kMostRows * threads), groups = std::clamp<int64_t>(some / 8, 1, threads);
      const int64_t parts = std::min<int64_t>(threads / groups, chunks_.size()), chunks = chunks_.size();
      std::vector<Best> found;
      for (int64_t at = 0; at < parts * some; ++at) found.emplace_back(*this, from[start + at % some]);
      run_tasks(frame.team, threads, groups * parts, [&] {
        return [&](int64_t task) {
          const int64_t group = task / parts, part = task % parts, first = some * group / groups;
          scan(&found[part * some + first], some * (group + 1) / groups - first, chunks * part / parts, chunks * (part + 1) / parts);
        };
      });
      run_tasks(frame.team, threads, some, [&] {
        return [&](int64_t row) {
          for (int64_t part = 1; part < parts; ++part) found[row].absorb(found[part * some + row]);
          found[row].write(values + (start + row) * k_, indices + (start + row) * k_);
        };
      });
    }
  }

 private:
  static constexpr int64_t kChunk = 256, kMostRows = 48;

  // A rough score is off by at most the row's length x `loss`, plus the row's own loss x `length`.
  struct Error {
    float loss = 0, length = 0, bias = 0;  // the last is what adding the bias may round away
  };

  struct Chunk {
    Layer layer;
    Error most;
  };

  // The items that may be among one row's best. Scores leave out the row's product with the mean item.
  class Best {
   public:
    const float* row;
    float threshold = -INFINITY;  // at least k items score this much

    Best(const Retrieval& call, const float* row) : row(row), call_(call), room_(2 * call.k_) {}

    // The row's int8 form has steps of this size.
    void start(float step) {
      double squares = 0, lost = 0;
      for (int64_t at = 0; at < call_.depth_; ++at) {
        const double value = row[at], rest = step > 1e-30f ? value - step * std::nearbyint(value / step) : value;
        squares += value * value, lost += rest * rest;
      }
      length_ = float(std::sqrt(squares)), loss_ = float(1.01 * std::sqrt(lost) + 1e-6 * length_);
    }

    float margin(const Error& error) const { return length_ * error.loss + loss_ * error.length + error.bias + 1e-30f; }

    void offer(int64_t item, float score, float margin) {
      if (score + margin < threshold) return;
      const bool is_known = std::isfinite(score + margin);
      candidates_.push_back({is_known ? score - margin : -INFINITY, is_known ? score + margin : INFINITY, item});
      if (int64_t(candidates_.size()) < room_) return;
      prune();
      if (int64_t(candidates_.size()) > 16 * call_.k_) settle();
      room_ = 2 * int64_t(candidates_.size());
    }

    void absorb(const Best& other) { candidates_.insert(candidates_.end(), other.candidates_.begin(), other.candidates_.end()); }

    void write(float* values, int64_t* indices) {
      prune(), settle();
      // Only items that have been written to since they were packed can leave too few.
      if (int64_t(candidates_.size()) < call_.k_) bad_input("the items have changed since the model was opened");
      for (int64_t at = 0; at < call_.k_; ++at) values[at] = candidates_[at].score, indices[at] = candidates_[at].item;
    }

   private:
    struct Candidate {
      float low, high;
      int64_t item;
      float score = 0;  // once it is settled
    };

    void prune() {
      if (int64_t(candidates_.size()) < call_.k_) return;
      const auto last = candidates_.begin() + call_.k_ - 1;
      std::nth_element(candidates_.begin(), last, candidates_.end(), [](auto& a, auto& b) { return a.low > b.low; });
      threshold = std::max(threshold, last->low);
      const auto is_out = [&](const Candidate& each) { return each.high < threshold; };
      candidates_.erase(std::remove_if(last + 1, candidates_.end(), is_out), candidates_.end());
    }

    // Keeps the best k by their exact scores, in order. NaN counts as the largest, and ties go to the earlier item.
    void settle() {
      for (const Candidate& each : candidates_) __builtin_prefetch(call_.item(each.item));
      for (Candidate& each : candidates_) each.score = dot(row, call_.item(each.item), call_.depth_) + call_.bias(each.item);
      const auto end = candidates_.begin() + std::min<int64_t>(call_.k_, candidates_.size());
      std::partial_sort(candidates_.begin(), end, candidates_.end(), [](auto& a, auto& b) {
        if (std::isnan(a.score) != std::isnan(b.score)) return std::isnan(a.score);
        return a.score > b.score || (!(a.score < b.score) && a.item < b.item);
      });
      candidates_.erase(end, candidates_.end());
    }

    const Retrieval& call_;
    std::vector<Candidate> candidates_;
    int64_t room_;
    float length_ = 0, loss_ = 0;
  };

  const float* item(int64_t number) const { return items_.as<float>() + number * depth_; }
  float bias(int64_t number) const { return bias_.tensor.data ? bias_.as<float>()[number] : 0.f; }

  // What all items share says nothing of their order, and would only widen the bounds.
  void find_mean() {
    std::vector<double> sums(depth_);
    for (int64_t number = 0; number < count_; ++number) {
      for (int64_t at = 0; at < depth_; ++at) sums[at] += item(number)[at];
    }
    for (double sum : sums) mean_.push_back(std::isfinite(sum) ? float(sum / double(count_)) : 0.f);
  }

  void add_chunk(int64_t first) {
    const int64_t count = std::min(kChunk, count_ - first);
    std::vector<float> centred(count * depth_), biases(count);
    for (int64_t number = 0; number < count; ++number) {
      for (int64_t at = 0; at < depth_; ++at) centred[number * depth_ + at] = item(first + number)[at] - mean_[at];
      biases[number] = bias(first + number);
    }
    Chunk chunk{Layer(Packed::int8, centred.data(), count, depth_, biases.data()), {}};
    for (int64_t number = 0; number < count; ++number) {
      const float step = chunk.layer.scales.as<float>()[number];
      double lost = 0, kept = 0, whole = 0;
      for (int64_t at = 0; at < depth_; ++at) {
        const double value = centred[number * depth_ + at], rounded = step * std::nearbyint(float(value) / step);
        lost += (value - rounded) * (value - rounded), kept += rounded * rounded;
        whole += double(item(first + number)[at]) * item(first + number)[at];
      }
      // Either way of scoring rounds in float32 too.
      const double rounding = double(depth_ + 8) * 0x1p-23 * (std::sqrt(whole) + std::sqrt(kept));
      const Error own{float(1.01 * std::sqrt(lost) + rounding), float(std::sqrt(kept)), std::abs(biases[number]) * 0x1p-21f};
      const auto raise = [](float& most, float size) { most = std::isnan(size) ? INFINITY : std::max(most, size); };
      raise(chunk.most.loss, own.loss), raise(chunk.most.length, own.length), raise(chunk.most.bias, own.bias);
      errors_.push_back(own);
    }
    chunks_.push_back(std::move(chunk));
  }

  void scan(Best* rows, int64_t count, int64_t first_chunk, int64_t end_chunk) const {
    static thread_local Reusable<float> memory;
    float* const scores = memory.with_room_for(count * kChunk);
    std::vector<const float*> in(count);
    std::vector<float*> out(count);
    for (int64_t row = 0; row < count; ++row) in[row] = rows[row].row, out[row] = scores + row * kChunk;
    const LayerRows narrowed = chunks_[0].layer.narrowed({in.data(), nullptr, out.data(), count});
    for (int64_t row = 0; row < count; ++row) rows[row].start(narrowed.scales[row]);
    for (int64_t number = first_chunk; number < end_chunk; ++number) {
      const Chunk& chunk = chunks_[number];
      chunk.layer.run_narrowed(narrowed);
      for (int64_t row = 0; row < count; ++row) {
        Best& best = rows[row];
        const float *const own = out[row], least = best.threshold - best.margin(chunk.most);
        for (int64_t first = 0; first < chunk.layer.outputs; first += 4 * kLanes) {
          const auto is_low = [&](int vector) { return load(own + first + vector * kLanes) < least; };
          if (!any_of(~(is_low(0) & is_low(1) & is_low(2) & is_low(3)))) continue;
          for (int64_t at = first; at < std::min<int64_t>(first + 4 * kLanes, chunk.layer.outputs); ++at) {
            if (!(own[at] < least)) best.offer(number * kChunk + at, own[at], best.margin(errors_[number * kChunk + at]));
          }
        }
      }
    }
  }

  Stored items_, bias_;
  TokenRows::Source source_;
  int64_t values_, indices_, count_, depth_, k_;
  std::vector<float> mean_;
  std::vector<Chunk> chunks_;
  std::vector<Error> errors_;
};

}  // namespace
}  // namespace recexport
