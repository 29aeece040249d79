// One direction of an RNN, GRU or LSTM layer, over each sample's tokens. The inputs' share of the gates has been
// computed for all of them at once.
#pragma once

#include <numeric>

#include "layer.h"
#include "tasks.h"
#include "tokens.h"

namespace recexport {
namespace {

// A state is the hidden values, and in an LSTM then the cell's. The result is the state after each token.
class Recurrent : public Call {
 public:
  Recurrent(const Fields& fields, Scope& scope)
      : cell_(Cell(fields["cell"].choice({"gru", "lstm", "tanh", "relu"}))), is_lstm_(cell_ == Cell::lstm),
        is_reversed_(fields["is_reversed"].flag()), layer_(fields, scope.constants), width_(layer_.inputs),
        state_size_(width_ << is_lstm_), value_(scope.value(fields["value"])), samples_(fields["samples"], scope),
        tokens_(fields["tokens"], scope), gates_(fields["gates"], scope), states_(fields["state"], scope) {
    fields.require(layer_.outputs == (cell_ > Cell::lstm ? 1 : 3 + is_lstm_) * width_, "has other gates than its cell");
  }

  void run(Frame& frame) const override {
    const Tokens tokens(tokens_, samples_(frame), frame);
    const TokenRows given(gates_, tokens.count, layer_.outputs, frame),
        firsts(states_, tokens.samples, state_size_, frame);
    auto* const out = static_cast<float*>(
        frame.define(value_, bounded({nullptr, RECEXPORT_FLOAT32, 2, {tokens.count, state_size_}})).data);
    if (!tokens.count) return;
    // Samples of about one length go together, so that their product keeps its rows to the end.
    auto* const order = static_cast<int64_t*>(frame.temporary(vector_of(RECEXPORT_INT64, tokens.samples)).data);
    std::iota(order, order + tokens.samples, 0);
    std::sort(order, order + tokens.samples, [&](int64_t a, int64_t b) { return tokens.length(a) > tokens.length(b); });
    const int threads = threads_for(frame.team, double(tokens.count) * double(layer_.outputs * (width_ + 32)));
    const int64_t together = std::clamp<int64_t>(round_up(tokens.samples / (4 * threads), 6), 6, kMostTogether);
    run_tasks(frame.team, threads, ceil_div(tokens.samples, together), [&] {
      static thread_local Reusable<float> memory;
      return [&, own = memory.with_room_for(together * layer_.outputs)](int64_t group) {
        const int64_t* const samples = order + group * together;
        int64_t count = std::min(together, tokens.samples - group * together);
        const float* states[kMostTogether];
        float* shares[kMostTogether];
        for (int64_t at = 0; at < count; ++at) states[at] = firsts[samples[at]], shares[at] = own + at * layer_.outputs;
        for (int64_t turn = 0; turn < tokens.length(samples[0]); ++turn) {
          while (turn >= tokens.length(samples[count - 1])) --count;
          layer_.run({states, nullptr, shares, count});
          const auto token_of = [&](int64_t at) {
            return is_reversed_ ? tokens.first(samples[at] + 1) - 1 - turn : tokens.first(samples[at]) + turn;
          };
          // All samples' gates come first, so that many are under way at once.
          for (int64_t at = 0; at < count; ++at) open_gates(given[token_of(at)], shares[at]);
          for (int64_t at = 0; at < count; ++at) {
            float* const next = out + token_of(at) * state_size_;
            advance(given[token_of(at)], shares[at], std::exchange(states[at], next), next);
          }
        }
      };
    });
  }

 private:
  static constexpr int64_t kMostTogether = 24;

  ALWAYS_INLINE void open_gates(const float* from_input, float* from_state) const {
    const auto squash = [&](int64_t first, int64_t count) {
      for_each_vector(count, [&](int64_t at, int lanes) {
        store(from_state + first + at,
              sigmoid(load(from_input + first + at, lanes) + load(from_state + first + at, lanes)), lanes);
      });
    };
    if (cell_ <= Cell::lstm) squash(0, 2 * width_);
    if (is_lstm_) squash(3 * width_, width_);
  }

  ALWAYS_INLINE void advance(const float* from_input, const float* from_state, const float* kept, float* to) const {
    const int64_t width = width_;
    if (cell_ > Cell::lstm) {
      return for_each_vector(width, [&](int64_t at, int lanes) {
        const Floats sum = load(from_input + at, lanes) + load(from_state + at, lanes);
        store(to + at, cell_ == Cell::tanh ? hyperbolic_tangent(sum) : relu(sum), lanes);
      });
    }
    for_each_vector(width, [&](int64_t at, int lanes) {
      const auto part = [&](const float* parts, int number) { return load(parts + number * width + at, lanes); };
      if (is_lstm_) {
        const Floats fresh = hyperbolic_tangent(part(from_input, 2) + part(from_state, 2));
        const Floats cell = part(from_state, 1) * part(kept, 1) + part(from_state, 0) * fresh;
        store(to + width + at, cell, lanes), store(to + at, part(from_state, 3) * hyperbolic_tangent(cell), lanes);
      } else {
        const Floats fresh = hyperbolic_tangent(part(from_input, 2) + part(from_state, 0) * part(from_state, 2));
        store(to + at, (part(kept, 0) - fresh) * part(from_state, 1) + fresh, lanes);
      }
    });
  }

  enum class Cell { gru, lstm, tanh, relu } cell_;
  bool is_lstm_, is_reversed_;
  Layer layer_;  // from the hidden values to their share of the gates
  int64_t width_, state_size_, value_;
  Expression samples_;
  Tokens::Source tokens_;
  TokenRows::Source gates_, states_;
};

}  // namespace
}  // namespace recexport
