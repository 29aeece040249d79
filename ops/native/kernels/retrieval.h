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
    fields.require(matrix.dtype == RECEXPORT_FLOAT32 && matrix.rank == 2 && elements(matrix),
                   "has no matrix of floats");
    count_ = matrix.shape[0], depth_ = matrix.shape[1], k_ = fields["k"].number(1, count_);
    fields.require(depth_ <= 1 << 14 && count_ <= INT32_MAX, "is too large");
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
    auto* const values =
        static_cast<float*>(frame.define(values_, bounded({nullptr, RECEXPORT_FLOAT32, 2, {rows, k_}})).data);
    auto* const indices = static_cast<int64_t*>(frame.define(indices_, {nullptr, RECEXPORT_INT64, 2, {rows, k_}}).data);
    const int threads = threads_for(frame.team, double(std::max<int64_t>(rows, 4)) * double(count_ * depth_) / 2);
    for (int64_t start = 0; start < rows; start += kMostRows * threads) {
      // Threads share the rows if there are enough of them, and else the items.
      const int64_t some = std::min(rows - start, kMostRows * threads),
                    groups = std::clamp<int64_t>(some / 8, 1, threads);
      const int64_t parts = std::min<int64_t>(threads / groups, chunks_.size()), chunks = chunks_.size();
      std::vector<Best> found;
      for (int64_t at = 0; at < parts * some; ++at) found.emplace_back(*this, from[start + at % some]);
      run_tasks(frame.team, threads, groups * parts, [&] {
        return [&](int64_t task) {
          const int64_t group = task / parts, part = task % parts, first = some * group / groups;
          scan(&found[part * some + first], some * (group + 1) / groups - first, chunks * part / parts,
               chunks * (part + 1) / parts);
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
  struct ErrorBound {
    float loss = 0, length = 0, bias = 0;  // the last is what adding the bias may round away
  };

  struct Chunk {
    Layer layer;
    ErrorBound most;
  };

  // The items that may be among one row's best. Scores leave out the row's product with the mean item.
  class Best {
   public:
    const float* row;
    float threshold = -INFINITY;  // at least k items score this much

    Best(const Retrieval& call, const float* row)
        : row(row), call_(call), room_(32 * call.k_), lows_(call.k_ + 2, -INFINITY) {
      lows_.back() = INFINITY, candidates_.reserve(room_ / 2);
    }

    // The row's int8 form has steps of this size.
    void start(float step) {
      double squares = 0, lost = 0;
      for (int64_t at = 0; at < call_.depth_; ++at) {
        const double value = row[at], rest = step > 1e-30f ? value - step * std::nearbyint(value / step) : value;
        squares += value * value, lost += rest * rest;
      }
      length_ = float(std::sqrt(squares)), loss_ = float(1.01 * std::sqrt(lost) + 1e-6 * length_);
    }

    float margin(const ErrorBound& error) const {
      return length_ * error.loss + loss_ * error.length + error.bias + 1e-30f;
    }

    void offer(int64_t item, float score, float margin) {
      if (score + margin < threshold) return;
      const bool is_known = std::isfinite(score + margin);
      candidates_.push_back({is_known ? score + margin : INFINITY, std::uint32_t(item)});
      if (is_known) raise(score - margin);
      if (int64_t(candidates_.size()) < room_) return;
      prune();
      if (int64_t(candidates_.size()) > room_ / 2) settle();
    }

    void absorb(const Best& other) {
      candidates_.insert(candidates_.end(), other.candidates_.begin(), other.candidates_.end());
      for (int64_t at = 1; at <= call_.k_; ++at) raise(other.lows_[at]);
    }

    void write(float* values, int64_t* indices) {
      prune(), settle();
      if (int64_t(candidates_.size()) < call_.k_) damaged("the items leave too few candidates");
      for (int64_t at = 0; at < call_.k_; ++at) values[at] = call_.score(row, indices[at] = candidates_[at].item);
    }

   private:
    struct Candidate {
      float high;  // the most that it may score
      std::uint32_t item;
    };

    // Notes that one more item scores at least this.
    void raise(float low) {
      if (!(low > threshold)) return;
      float* const heap = lows_.data();
      int64_t at = 1;
      for (int64_t child; (child = 2 * at) <= call_.k_; at = child) {
        child += heap[child + 1] < heap[child];
        if (heap[child] >= low) break;
        heap[at] = heap[child];
      }
      heap[at] = low, threshold = heap[1];
    }

    void prune() {
      std::size_t count = 0;
      for (const Candidate each : candidates_) candidates_[count] = each, count += !(each.high < threshold);
      candidates_.resize(count);
    }

    // Keeps the best k by their exact scores, in order. NaN counts as the largest, and ties go to the earlier item.
    void settle() {
      for (const Candidate& each : candidates_) {
        for (int64_t at = 0; at < std::min<int64_t>(call_.depth_, 64); at += 16)
          __builtin_prefetch(call_.item(each.item) + at);
      }
      std::vector<std::pair<std::uint64_t, float>> ranked;
      ranked.reserve(candidates_.size());
      for (const Candidate& each : candidates_) {
        const float found = call_.score(row, each.item), score = std::isnan(found) ? NAN : found + 0.f;
        const auto bits = read<std::uint32_t>(&score), falling = bits >> 31 ? bits : ~bits & INT32_MAX;
        ranked.emplace_back(std::uint64_t(falling) << 32 | each.item, each.high);
      }
      const auto end = ranked.begin() + std::min<int64_t>(call_.k_, ranked.size());
      const auto is_before = [](auto& a, auto& b) { return a.first < b.first; };
      std::nth_element(ranked.begin(), end, ranked.end(), is_before), std::sort(ranked.begin(), end, is_before);
      candidates_.clear();
      for (auto each = ranked.begin(); each != end; ++each)
        candidates_.push_back({each->second, std::uint32_t(each->first)});
    }

    const Retrieval& call_;
    std::vector<Candidate> candidates_;
    int64_t room_;
    std::vector<float> lows_;  // a heap, from 1 on, of what the best k score at least
    float length_ = 0, loss_ = 0;
  };

  const float* item(int64_t number) const { return items_.as<float>() + number * depth_; }
  float bias(int64_t number) const { return bias_.tensor.data ? bias_.as<float>()[number] : 0.f; }

  float score(const float* row, int64_t number) const { return dot(row, item(number), depth_) + bias(number); }

  // The mean item is subtracted: it does not change the ranking, and would widen the error bounds.
  void find_mean() {
    std::vector<double> sums(depth_);
    for (int64_t number = 0; number < count_; ++number) {
      for (int64_t at = 0; at < depth_; ++at) sums[at] += item(number)[at];
    }
    for (double sum : sums) mean_.push_back(std::isfinite(sum) ? float(sum / double(count_)) : 0.f);
  }

  void add_chunk(int64_t first) {
    const int64_t count = std::min(kChunk, count_ - first);
    std::vector<float> centred(round_up(count, kPanelWidth) * depth_), biases(round_up(count, kPanelWidth));
    for (int64_t number = 0; number < count; ++number) {
      for (int64_t at = 0; at < depth_; ++at) centred[number * depth_ + at] = item(first + number)[at] - mean_[at];
      // A negative bias is raised past its rounding, so that a ban of -1e9 does not widen the whole chunk's margin.
      biases[number] = bias(first + number) * (bias(first + number) < 0 ? 1 - 0x1p-20f : 1);
    }
    Chunk chunk{Layer(Packed::int8, centred.data(), biases.size(), depth_, biases.data()), {}};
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
      const ErrorBound own{float(1.01 * std::sqrt(lost) + rounding), float(std::sqrt(kept)),
                           std::abs(biases[number]) * (biases[number] < 0 ? 0x1p-19f : 0x1p-21f)};
      const auto raise = [](float& most, float size) { most = std::isnan(size) ? INFINITY : std::max(most, size); };
      raise(chunk.most.loss, own.loss), raise(chunk.most.length, own.length);
      if (!(biases[number] < 0)) raise(chunk.most.bias, own.bias);
      errors_.push_back(own);
    }
    chunks_.push_back(std::move(chunk));
  }

  void scan(Best* rows, int64_t count, int64_t first_chunk, int64_t end_chunk) const {
    const float* in[kMostRows];
    float least[kMostRows];
    for (int64_t row = 0; row < count; ++row) in[row] = rows[row].row;
    // Without VNNI, rows of seven bits are twice as quick, and leave only a few more candidates.
    const int offset = Layer::has_unsigned_inputs() ? 128 : 64;
    const LayerRows narrowed = chunks_[0].layer.narrowed({in, nullptr, nullptr, count}, offset - 1, offset);
    for (int64_t row = 0; row < count; ++row) rows[row].start(narrowed.scales[row]);
    static thread_local Reusable<Hit> memory;
    Hit* const hits = memory.with_room_for(count * kChunk / kLanes + 1);
    for (int64_t number = first_chunk; number < end_chunk; ++number) {
      const Chunk& chunk = chunks_[number];
      for (int64_t row = 0; row < count; ++row) least[row] = rows[row].threshold - rows[row].margin(chunk.most);
      const Hit* end;
#if RECEXPORT_AVX512
      if (Layer::has_unsigned_inputs()) end = find_hits<Avx512Vnni>(chunk.layer, narrowed, least, hits);
      else
#endif
        end = find_hits<PositiveInt8<64>>(chunk.layer, narrowed, least, hits);
      for (const Hit* hit = hits; hit < end; ++hit) {
        Best& best = rows[hit->row];
        for (unsigned lanes = hit->lanes; lanes; lanes &= lanes - 1) {
          const int64_t lane = __builtin_ctz(lanes), item = number * kChunk + hit->first + lane;
          if (item < count_) best.offer(item, hit->scores[lane], best.margin(errors_[item]));
        }
      }
    }
  }

  // A vector of one row's scores, some lanes of which are not below the least that could matter.
  struct Hit {
    float scores[kLanes];
    std::uint32_t lanes;
    std::uint16_t row, first;
  };

  template <class Math>
  __attribute__((noinline)) static Hit* find_hits(const Layer& layer, const LayerRows& rows, const float* least,
                                                  Hit* next) {
    const int64_t depth = ceil_div(layer.inputs, 4), count = rows.count;
    const float *const factors = layer.scales.as<float>(), *const biases = layer.bias.as<float>(),
                       *const sums = layer.sums.as<float>();
    const float* const steps = rows.scales;
    const ByRows left{rows.in};
    for (int64_t column = 0; column < layer.outputs; column += kPanelWidth) {
      const Panel panel{layer.weights.as<float>() + column * depth, kPanelWidth, depth};
      const auto note = [&](int64_t row, int vector, Ints sum) __attribute__((always_inline)) {
        const int64_t at = column + vector * kLanes;
        if (Math::kOffset) sum -= Math::kOffset * __builtin_convertvector(load(sums + at), Ints);
        const Floats scores = to_floats(sum) * (steps[row] * load(factors + at)) + load(biases + at);
        if (const unsigned lanes = bits_of(~(scores < least[row])); __builtin_expect(lanes != 0, 0)) {
          store(next->scores, scores), next->lanes = lanes, next->row = std::uint16_t(row),
                                       next++->first = std::uint16_t(at);
        }
      };
      int64_t row = 0;
      for (; count - row >= 4; row += 4) multiply_block<Math, 4, kPanelVectors>(left, row, panel, note);
      for (; row < count; ++row) multiply_block<Math, 1, kPanelVectors>(left, row, panel, note);
    }
    return next;
  }

  Stored items_, bias_;
  TokenRows::Source source_;
  int64_t values_, indices_, count_, depth_, k_;
  std::vector<float> mean_;
  std::vector<Chunk> chunks_;
  std::vector<ErrorBound> errors_;
};

}  // namespace
}  // namespace recexport
