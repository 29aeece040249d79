// Attention over each sample's own tokens, a few queries at a time.
//
// The queries are a vector's lanes. So keys and values are read where they lie, a head of any size wastes no lanes,
// and a softmax needs no step across lanes.
#pragma once

#include <numeric>

#include "formula.h"
#include "gemm.h"
#include "tasks.h"
#include "tokens.h"

namespace recexport {
namespace {

// Some consecutive queries of one sample.
struct QueryBlock {
  int64_t first, count, positions[kTileQueries] = {};
  PairTile tile;
  Floats seen[kTileQueries / kLanes] = {};  // nonzero for a query that a key has reached

  QueryBlock(const Tokens& queries, int64_t sample, int64_t first)
      : first(first), count(std::min(kTileQueries, queries.first(sample + 1) - first)) {
    const int64_t width = round_up(count, kLanes);
    for (int64_t at = 0; at < width; ++at) positions[at] = queries.position(sample, first + std::min(at, count - 1));
    tile = {sample,  0, positions, width, positions[width - 1] - positions[0] == width - 1 && count == width,
            nullptr, 0};
  }

  // Notes a tile's mask. Returns a bit for each key that reaches any query, and whether each reaches them all.
  std::pair<std::uint32_t, bool> meet(const float* keeps, int64_t count) {
    const int64_t width = tile.width, second = width - kLanes;
    Floats sums[2] = {};
    std::uint32_t reached = 0;
    for (int64_t key = 0; key < count; ++key, keeps += width) {
      const Floats a = load(keeps), b = load(keeps + second);
      sums[0] += a, sums[1] += b, reached |= std::uint32_t(any_of(a + b != 0.f)) << key;
    }
    seen[0] += sums[0], seen[1] += sums[1];
    return {reached, !any_of(sums[0] + sums[1] != float(2 * __builtin_popcount(reached)))};
  }

  bool has_blind_query() const { return any_of((seen[0] == 0.f) | (seen[1] == 0.f)); }
};

// An optional formula, with its views for one request.
struct BoundFormula {
  const Formula* formula;
  std::vector<Strided> views;

  BoundFormula(const std::optional<Formula>& given, const Tensor& pairs, const Frame& frame)
      : formula(given ? &*given : nullptr), views(given ? given->views(pairs, frame) : std::vector<Strided>()) {}

  int64_t floats() const { return formula ? formula->floats() : 0; }
  // Takes its registers from the front of `memory`.
  std::optional<Formula::Evaluator> evaluator(float*& memory) const {
    if (!formula) return std::nullopt;
    return Formula::Evaluator(*formula, views.data(), std::exchange(memory, memory + floats()));
  }
};

inline std::optional<Formula> formula_from(const Fields& fields, const char* name, Scope& scope) {
  return fields.has(name) ? std::optional<Formula>(std::in_place, fields[name], scope) : std::nullopt;
}

// weights = after(softmax(logits(query . key))). Each formula may be left out, and without `after` so may the softmax.
//
// A pair outside `keeps` has no weight, and `logits` need hold only for the others. But a softmax over nothing but
// finite masks does weigh them. So if there is an `unmasked`, it gives the logits of all pairs for a query that keeps
// no key, or whose largest logit is at most `floor`.
class Attention : public Call {
 public:
  Attention(const Fields& fields, Scope& scope)
      : value_(scope.value(fields["value"])), samples_(fields["samples"], scope),
        heads_(fields["heads"].number(1, 1 << 12)), depth_(fields["depth"].number(1, 1 << 14)),
        value_depth_(fields["value_depth"].number(1, 1 << 14)),
        softmax_(Softmax(fields["softmax"].choice({"none", "plain", "safe"}))), query_tokens_(fields["queries"], scope),
        key_tokens_(fields["keys"], scope), queries_(fields["query"], scope), keys_(fields["key"], scope),
        values_(fields["values"], scope), keeps_(formula_from(fields, "keeps", scope)),
        logits_(formula_from(fields, "logits", scope)), unmasked_(formula_from(fields, "unmasked", scope)),
        after_(formula_from(fields, "after", scope)), floor_(fields.has("floor") ? fields["floor"].real() : NAN) {
    fields.require(!fields.has("floor") || unmasked_, "has a floor and no unmasked logits");
    fields.require(!keeps_ || !keeps_->is_by_head(), "has a mask for each head");
  }

  void run(Frame& frame) const override {
    const Tokens queries(query_tokens_, samples_(frame), frame), keys(key_tokens_, queries.samples, frame);
    const Tensor& out =
        frame.define(value_, bounded({nullptr, RECEXPORT_FLOAT32, 3, {queries.count, heads_, value_depth_}}));
    if (!queries.count || !keys.width) return void(std::memset(out.data, 0, bytes_of(out)));
    const Tensor pairs{nullptr, 0, 4, {queries.samples, heads_, keys.width, queries.width}};
    const Job job{queries,
                  keys,
                  {queries_, queries.count, heads_ * depth_, frame},
                  {keys_, keys.count, heads_ * depth_, frame},
                  {values_, keys.count, heads_ * value_depth_, frame},
                  {{keeps_, pairs, frame}, {logits_, pairs, frame}, {unmasked_, pairs, frame}, {after_, pairs, frame}},
                  static_cast<float*>(out.data)};

    const int64_t most_blocks = queries.count / kTileQueries + queries.samples;
    auto* const blocks = static_cast<int64_t*>(frame.temporary(vector_of(RECEXPORT_INT64, 2 * most_blocks)).data);
    int64_t count = 0, longest = 0;
    double work = 0;
    for (int64_t sample = 0; sample < queries.samples; ++sample) {
      // Under a causal mask the last block takes the longest, so it goes first.
      for (int64_t block = ceil_div(queries.length(sample), kTileQueries); block-- > 0; ++count) {
        blocks[2 * count] = sample, blocks[2 * count + 1] = queries.first(sample) + block * kTileQueries;
        work += double(kTileQueries * keys.length(sample)) * double(heads_ * (depth_ + value_depth_ + 16));
        longest = std::max(longest, keys.length(sample));
      }
    }
    bounded({nullptr, 0, 3, {heads_, longest, kTileQueries}});
    run_tasks(frame.team, threads_for(frame.team, work), count, [&] {
      return [&, worker = Worker(*this, job, longest)](int64_t block) {
        worker.run(blocks[2 * block], blocks[2 * block + 1]);
      };
    });
  }

 private:
  enum Softmax { none, plain, safe };

  struct Job {
    const Tokens &query_tokens, &key_tokens;
    TokenRows queries, keys, values;
    BoundFormula formulas[4];
    float* out;
  };

  class Worker {
    using Evaluator = std::optional<Formula::Evaluator>;

   public:
    Worker(const Attention& call, const Job& job, int64_t longest)
        : call_(call), job_(job), pitch_(longest * kTileQueries) {
      static thread_local Reusable<float> floats;
      static thread_local Reusable<int64_t> positions;
      static thread_local Reusable<const float*> rows;
      int64_t count = call.heads_ * (pitch_ + (call.depth_ + 2) * kTileQueries) + call.value_depth_ * kTileQueries;
      for (const BoundFormula& each : job.formulas) count += each.floats();
      float* memory = floats.with_room_for(count);
      Evaluator* const evaluators[] = {&keeps_, &logits_, &unmasked_, &after_};
      for (int at = 0; at < 4; ++at) {
        if (const auto found = job.formulas[at].evaluator(memory)) evaluators[at]->emplace(*found);
      }
      panel_ = memory, sums_ = panel_ + call.heads_ * call.depth_ * kTileQueries;
      scales_ = sums_ + call.value_depth_ * kTileQueries, weights_ = scales_ + 2 * call.heads_ * kTileQueries;
      positions_ = positions.with_room_for(longest + kTileKeys), values_ = rows.with_room_for(longest);
    }

    void run(int64_t sample, int64_t first) const {
      QueryBlock block(job_.query_tokens, sample, first);
      const float* rows[kTileQueries];
      for (int64_t at = 0; at < block.tile.width; ++at) rows[at] = job_.queries[first + std::min(at, block.count - 1)];
      transpose_rows([&](int64_t row) { return rows[row]; }, panel_, block.tile.width, block.tile.width,
                     call_.heads_ * call_.depth_);

      const int64_t count = score(block, keeps_, logits_);
      if (!keeps_ || !unmasked_) return void(weigh(block, count));
      if (!block.has_blind_query()) {
        if (weigh(block, count)) return;
        if (job_.key_tokens.length(sample) < job_.key_tokens.width) {
          bad_input(
              "all of a query's attention scores are as low as its mask, so the result would depend on padding "
              "that was not computed: mask with -inf");
        }
      }
      weigh(block, score(block, std::nullopt, unmasked_));
    }

   private:
    // Writes the block's results, from its logits. Returns whether each query has a logit above the floor.
    bool weigh(const QueryBlock& block, int64_t count) const {
      bool is_above = true;
      if (after_) {
        for (int64_t head = 0; head < call_.heads_; ++head) is_above &= normalise(head, count, block.tile.width, true);
        for (int64_t start = 0; start < count; start += kTileKeys) {
          PairTile tile = block.tile;
          tile.keys = positions_ + start, tile.count = std::min(kTileKeys, count - start);
          after_->shared(tile);
          for (; tile.head < call_.heads_; ++tile.head)
            after_->apply(tile, weights_ + tile.head * pitch_ + start * tile.width);
        }
      }
      const bool is_scaled = call_.softmax_ != none && !after_;
      for (int64_t head = 0; head < call_.heads_; ++head) {
        if (is_scaled) is_above &= normalise(head, count, block.tile.width, false);
        mix(block, head, count, is_scaled);
      }
      return is_above;
    }

    // Writes each head's logits for the keys that reach a query, and returns how many those are.
    int64_t score(QueryBlock& block, const Evaluator& keeps, const Evaluator& logits) const {
      const int64_t sample = block.tile.sample, width = block.tile.width, end = job_.key_tokens.first(sample + 1);
      const Floats nothing = splat(call_.softmax_ == none ? 0.f : -INFINITY);
      int64_t count = 0;
      for (int64_t start = job_.key_tokens.first(sample); start < end; start += kTileKeys) {
        PairTile tile = block.tile;
        tile.keys = positions_ + count, tile.count = std::min(kTileKeys, end - start);
        for (int64_t at = 0; at < tile.count; ++at)
          positions_[count + at] = job_.key_tokens.position(sample, start + at);
        const float* mask = keeps ? keeps->shared(tile) : nullptr;
        int64_t low = 0;
        if (mask) {
          const auto [reached, is_whole] = block.meet(mask, tile.count);
          if (!reached) continue;
          low = __builtin_ctz(reached), tile.count = 32 - __builtin_clz(reached) - low;
          if (low) std::memmove(positions_ + count, positions_ + count + low, tile.count * sizeof(int64_t));
          mask = is_whole && __builtin_popcount(reached) == tile.count ? nullptr : mask + low * width;
        }
        const float* keys[kTileKeys];
        for (int64_t at = 0; at < tile.count; ++at) {
          keys[at] = job_.keys[start + low + at], values_[count + at] = job_.values[start + low + at];
        }
        if (logits) logits->shared(tile);
        for (; tile.head < call_.heads_; ++tile.head) {
          float* const to = weights_ + tile.head * pitch_ + count * width;
          const int64_t column = tile.head * call_.depth_;
          multiply<Fp32, 2>(
              ByRows{keys, column}, tile.count, {panel_ + column * width, width, call_.depth_}, int(width / kLanes),
              [=](int64_t key, int vector, Floats sum) { store(to + key * width + vector * kLanes, sum); });
          if (logits) logits->apply(tile, to);
          for (int64_t at = 0; mask && at < tile.size(); at += kLanes) {
            store(to + at, select(load(mask + at) != 0.f, load(to + at), nothing));
          }
        }
        count += tile.count;
      }
      return count;
    }

    // Turns a head's logits into their softmax, or else leaves its division to `mix`, as scales. It returns what
    // `weigh` does.
    bool normalise(int64_t head, int64_t count, int64_t width, bool divides) const {
      Ints is_low{};
      for (int64_t first = 0; first < width; first += kLanes) {
        float* const column = weights_ + head * pitch_ + first;
        Floats even = splat(-INFINITY), odd = even, total{};
        for (int64_t key = 0; key < count; key += 2) {
          even = larger(even, load(column + key * width)),
          odd = larger(odd, load(column + std::min(key + 1, count - 1) * width));
        }
        const Floats most = larger(even, odd);
        is_low |= most <= call_.floor_;
        const Ints is_empty = (most == -INFINITY) & -(call_.softmax_ == safe);
        const Floats peak = select(is_empty, Floats{}, most);
#pragma GCC unroll 2
        for (int64_t key = 0; key < count; ++key) {
          const Floats weight = bounded_exponential(load(column + key * width) - peak);
          store(column + key * width, weight), total += weight;
        }
        const Floats scale = select(is_empty, Floats{}, 1.f / total);
        store(scales_ + first, scale);
        for (int64_t key = 0; divides && key < count; ++key)
          store(column + key * width, load(column + key * width) * scale);
      }
      return !any_of(is_low);
    }

    // Writes one head's weighted sum of the values.
    void mix(const QueryBlock& block, int64_t head, int64_t count, bool is_scaled) const {
      constexpr int64_t kSlab = 96;
      const int64_t width = block.tile.width, depth = call_.value_depth_;
      float* const sums = sums_;
      for (int64_t start = 0; start < count || !start; start += kSlab) {
        const Panel panel{weights_ + head * pitch_ + start * width, width, std::min(kSlab, count - start)};
        const float* const scales = is_scaled && start + kSlab >= count ? scales_ : nullptr;
        multiply<Fp32, 2>(ByColumns{values_ + start, head * depth}, depth, panel, int(width / kLanes),
                          [=](int64_t row, int vector, Floats sum) {
                            float* const to = sums + row * width + vector * kLanes;
                            if (start) sum += load(to);
                            store(to, scales ? sum * load(scales + vector * kLanes) : sum);
                          });
      }
      transpose(sums, width, job_.out + (block.first * call_.heads_ + head) * depth, call_.heads_ * depth, depth,
                block.count);
    }

    const Attention& call_;
    const Job& job_;
    int64_t pitch_;  // between two heads' weights
    Evaluator keeps_, logits_, unmasked_, after_;
    float *panel_, *sums_, *scales_, *weights_;
    int64_t* positions_;  // this and the values are of the keys that are kept
    const float** values_;
  };

  int64_t value_;
  Expression samples_;
  int64_t heads_, depth_, value_depth_;
  Softmax softmax_;
  Tokens::Source query_tokens_, key_tokens_;
  TokenRows::Source queries_, keys_, values_;
  std::optional<Formula> keeps_, logits_, unmasked_, after_;
  float floor_;  // without one, NaN, which no logit is below
};

// The mask of the keys that any of the queries keeps. With `is_soft`, a query that keeps none needs them all.
class Reach : public Call {
 public:
  Reach(const Fields& fields, Scope& scope)
      : result_(fields, scope), queries_(fields["queries"], scope), keeps_(std::in_place, fields["keeps"], scope),
        is_soft_(fields["is_soft"].flag()) {
    fields.require(result_.rank() == 2 && result_.dtype == RECEXPORT_BOOL && !keeps_->is_by_head(),
                   "is no mask of keys");
  }

  void run(Frame& frame) const override {
    const Tensor& mask = frame.define(result_.value, result_.like(frame));
    const Tokens queries(queries_, mask.shape[0], frame);
    const int64_t width = mask.shape[1];
    std::memset(mask.data, 0, bytes_of(mask));
    if (!queries.count || !width) return;
    const BoundFormula bound(keeps_, {nullptr, 0, 4, {queries.samples, 1, width, queries.width}}, frame);
    const double work = double(queries.count) * double(width) * double(keeps_->work_per_pair());
    run_tasks(frame.team, threads_for(frame.team, work), queries.samples, [&] {
      static thread_local Reusable<float> floats;
      float* memory = floats.with_room_for(bound.floats());
      return [&, keeps = *bound.evaluator(memory)](int64_t sample) {
        char* const reached = static_cast<char*>(mask.data) + sample * width;
        for (int64_t number = ceil_div(queries.length(sample), kTileQueries); number-- > 0;) {
          QueryBlock block(queries, sample, queries.first(sample) + number * kTileQueries);
          for (int64_t start = 0, keys[kTileKeys]; start < width; start += kTileKeys) {
            PairTile tile = block.tile;
            tile.keys = keys, tile.count = std::min(kTileKeys, width - start);
            if (!std::memchr(reached + start, 0, tile.count) && !(is_soft_ && block.has_blind_query())) continue;
            std::iota(keys, keys + tile.count, start);
            for (auto found = block.meet(keeps.shared(tile), tile.count).first; found; found &= found - 1) {
              reached[start + __builtin_ctz(found)] = 1;
            }
          }
          if (is_soft_ && block.has_blind_query()) return void(std::memset(reached, 1, width));
        }
      };
    });
  }

 private:
  Result result_;
  Tokens::Source queries_;
  std::optional<Formula> keeps_;
  bool is_soft_;
};

}  // namespace
}  // namespace recexport
