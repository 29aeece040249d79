// A formula over pairs of a query and a key, such as attention's mask or what it does to a score. It is computed for
// one tile of pairs at a time, so that no length x length tensor is stored.
#pragma once

#include "operation.h"
#include "strided.h"

namespace recexport {
namespace {

constexpr int64_t kTileKeys = 32, kTileQueries = 2 * kLanes, kTilePairs = kTileKeys * kTileQueries;

// Its pairs are [keys, width]: the lanes of a vector are queries.
struct PairTile {
  int64_t sample, head;
  const int64_t* queries;  // positions. The last one repeats up to the width, which is whole vectors
  int64_t width;
  bool is_run;  // whether those positions are consecutive
  const int64_t* keys;
  int64_t count;

  int64_t size() const { return count * width; }
};

class Formula {
  struct Instruction {
    enum Kind { function, tensor, lookup, score } kind;
    bool gives_integers = false;
    Operation operation;
    std::vector<std::size_t> operands;  // earlier instructions
    std::optional<Operand> view;        // over [samples, heads, keys, queries]
    int64_t size = 0, stride = 0;       // of the dimension that a lookup indexes
    bool wraps = false;
  };

 public:
  // The last instruction is the result. The first `fixed` ones are the same for every pair, and those up to `shared`
  // are the same for every head.
  Formula(const Fields& fields, Scope& scope) {
    for (const Fields& each : fields["instructions"].list()) instructions_.push_back(instruction_from(each, scope));
    const auto count = int64_t(instructions_.size());
    fields.require(count && count <= 4096 && !instructions_.back().gives_integers, "gives no floats");
    shared_ = fields["shared"].number(0, count), fixed_ = fields["fixed"].number(0, shared_);
    for (std::size_t at = 0; at < instructions_.size(); ++at) {
      const Instruction& each = instructions_[at];
      fields.require(each.kind != Instruction::score || at >= shared_, "shares a score between heads");
      places_.push_back(floats_), floats_ += kTilePairs << each.gives_integers;
    }
  }

  bool is_by_head() const { return shared_ < instructions_.size(); }
  int64_t floats() const { return floats_; }
  int64_t work_per_pair() const { return 4 * int64_t(instructions_.size()); }

  // The views for one call, whose pairs have this shape.
  std::vector<Strided> views(const Tensor& pairs, const Frame& frame) const {
    std::vector<Strided> found(instructions_.size());
    for (std::size_t at = 0; at < found.size(); ++at) {
      const Instruction& each = instructions_[at];
      if (!each.view) continue;
      found[at] = each.view->over(pairs, frame, each.size ? times(each.size - 1, each.stride) : 0);
      const int dtype = found[at].dtype;
      if (each.gives_integers ? dtype != RECEXPORT_INT64
                              : dtype != RECEXPORT_FLOAT32 && (dtype != RECEXPORT_BOOL || each.size)) {
        damaged("a formula reads ", dtype_name(dtype));
      }
    }
    return found;
  }

  // One thread's registers, in `floats()` of its memory.
  class Evaluator {
   public:
    Evaluator(const Formula& formula, const Strided* views, float* memory)
        : formula_(formula), views_(views), memory_(memory) {
      static constexpr int64_t origin[kTileKeys + kTileQueries] = {};
      run(0, formula.fixed_, {0, 0, origin, kTileQueries, false, origin, kTileKeys}, nullptr);
    }

    // Computes what all heads share. That is the result, unless the formula is by head.
    const float* shared(const PairTile& tile) const {
      run(formula_.fixed_, formula_.shared_, tile, nullptr);
      return memory_ + formula_.places_.back();
    }

    // Replaces one head's scores with the result.
    void apply(const PairTile& tile, float* scores) const {
      if (!formula_.is_by_head()) std::copy_n(memory_ + formula_.places_.back(), tile.size(), scores);
      run(formula_.shared_, formula_.instructions_.size(), tile, scores);
    }

   private:
    void run(std::size_t first, std::size_t end, const PairTile& tile, float* scores) const {
      const auto& all = formula_.instructions_;
      const auto place_of = [&](std::size_t at) {
        const bool is_in_scores = scores && at >= first && (all[at].kind == Instruction::score || at + 1 == all.size());
        return is_in_scores ? scores : memory_ + formula_.places_[at];
      };
      for (std::size_t at = first; at < end; ++at) {
        const Instruction& each = all[at];
        const void* operands[3];
        for (std::size_t n = 0; n < each.operands.size(); ++n) operands[n] = place_of(each.operands[n]);
        float* const to = place_of(at);
        if (each.kind == Instruction::function) each.operation.apply(to, operands, tile.size());
        else if (each.kind == Instruction::score) continue;
        else if (each.kind == Instruction::lookup)
          look_up(each, views_[at], tile, static_cast<const int64_t*>(operands[0]), to);
        else if (each.gives_integers) load_tile<int64_t>(views_[at], tile, reinterpret_cast<int64_t*>(to));
        else if (views_[at].dtype == RECEXPORT_BOOL) load_tile<std::uint8_t>(views_[at], tile, to);
        else load_tile<float>(views_[at], tile, to);
      }
    }

    const Formula& formula_;
    const Strided* views_;
    float* memory_;
  };

 private:
  Instruction instruction_from(const Fields& fields, Scope& scope) const {
    Instruction found{Instruction::Kind(fields["kind"].choice({"function", "load", "lookup", "score"}))};
    bool reads_integers = true;
    std::size_t arity = found.kind == Instruction::lookup;
    if (found.kind == Instruction::function) {
      const Operation& operation = found.operation = Operation(fields);
      arity = operation.arity, reads_integers = fields["in"].choice({"float32", "int64"});
      found.gives_integers = operation.gives == RECEXPORT_INT64;
    } else if (found.kind == Instruction::tensor) {
      found.view.emplace(fields["view"], scope, 4), found.gives_integers = fields["in"].choice({"float32", "int64"});
    } else if (found.kind == Instruction::lookup) {
      found.view.emplace(fields["view"], scope, 4), found.wraps = fields["wraps"].flag();
      found.size = fields["size"].number(1), found.stride = fields["stride"].number();
    }
    for (const Fields& each : fields["operands"].list()) {
      found.operands.push_back(each.index(instructions_.size()));
      each.require(instructions_[found.operands.back()].gives_integers == reads_integers, "is of another type");
    }
    fields.require(found.operands.size() == arity, "has a wrong number of operands");
    return found;
  }

  static const char* start_of(const Strided& view, const PairTile& tile) {
    return view.data + tile.sample * view.strides[0] + tile.head * view.strides[1];
  }

  template <class From, class To>
  static void load_tile(const Strided& view, const PairTile& tile, To* __restrict to) {
    const char* const start = start_of(view, tile);
    const int64_t by_key = view.strides[2], by_query = view.strides[3], width = tile.width, count = tile.count;
    const int64_t* const keys = tile.keys;
    const auto value_at = [](const char* place) {
      return std::is_same_v<From, std::uint8_t> ? To(read<From>(place) != 0) : To(read<From>(place));
    };
    // `fill(row, first, to)` writes a vector's worth of one key's pairs.
    const auto each_vector = [&](auto fill) {
      for (int64_t key = 0; key < count; ++key, to += width) {
        const char* const row = start + keys[key] * by_key;
        fill(row, 0, to);
        if (width > kLanes) fill(row, kLanes, to + kLanes);
      }
    };
    // In whole vectors, or a load of what has just been stored would wait for it.
    const auto copy = [](To* lanes, const void* from) {
      UNROLL
      for (std::size_t at = 0; at < sizeof(To) / 4 * kLanes; at += kLanes) {
        store(reinterpret_cast<float*>(lanes) + at, load(static_cast<const float*>(from) + at));
      }
    };
    if (!by_query) {
      each_vector([&](const char* row, int64_t, To* lanes) { std::fill_n(lanes, kLanes, value_at(row)); });
    } else if (!by_key) {
      To own[kTileQueries] = {};
      for (int64_t at = 0; at < width; ++at) own[at] = value_at(start + tile.queries[at] * by_query);
      each_vector([&](const char*, int64_t first, To* lanes) { copy(lanes, own + first); });
    } else if (tile.is_run && by_query == sizeof(From)) {
      each_vector([&, skipped = tile.queries[0]](const char* row, int64_t first, To* lanes) {
        const auto* from = reinterpret_cast<const std::uint8_t*>(row) + (skipped + first) * sizeof(From);
        if constexpr (sizeof(From) == 1) store(lanes, truth(widen<std::uint8_t>(from, kLanes) != 0));
        else copy(lanes, from);
      });
    } else {
      each_vector([&](const char* row, int64_t first, To* lanes) {
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = value_at(row + tile.queries[first + lane] * by_query);
      });
    }
  }

  static void look_up(const Instruction& how, const Strided& view, const PairTile& tile, const int64_t* indices,
                      float* to) {
    const auto* const table = reinterpret_cast<const float*>(start_of(view, tile));
    const int64_t size = how.size, stride = how.stride, count = tile.size();
    std::uint64_t signs = 0;
    for (int64_t at = 0; at < count; ++at) signs |= indices[at] | (std::uint64_t(size - 1) - indices[at]);
    if (signs >> 63) {
      for (int64_t at = 0; at < count; ++at) to[at] = table[checked_index(indices[at], size, how.wraps) * stride];
    } else {
      for (int64_t at = 0; at < count; ++at) to[at] = table[indices[at] * stride];
    }
  }

  std::vector<Instruction> instructions_;
  std::vector<int64_t> places_;  // of the registers
  int64_t floats_ = 0;
  std::size_t fixed_, shared_;
};

}  // namespace
}  // namespace recexport
