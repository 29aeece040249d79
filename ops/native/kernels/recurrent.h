// One direction of a GRU or an LSTM layer. The inputs' share of the gates has been computed for all positions at once.
#pragma once

#include "linear.h"

namespace recexport {
namespace {

struct Recurrent : Step {
  bool is_lstm, is_reversed;
  int64_t length, width, gate_count, state_size;
  Linear product;  // from the hidden state to its share of the gates
  View given, own, state, out;

  Recurrent(const Fields& fields, StepScope& scope)
      : is_lstm(fields["cell"].choice({"gru", "lstm"})), is_reversed(fields["is_reversed"].flag()),
        length(fields["length"].number(1, kMostElements)), width(fields["width"].number(1, kMostElements)),
        gate_count(3 + is_lstm), state_size(width << is_lstm), product(fields["product"], scope),
        given(fields["given"], scope, Access::read, {1, length}, {{gate_count * width}}),
        own(fields["own"], scope, Access::read, {1}, {{gate_count * width}}),
        state(fields["state"], scope, Access::write, {1}, {{state_size}}),
        out(fields["out"], scope, Access::write, {1, length}, {{state_size}}) {}

  void run(const Tile& tile) const override {
    for (int64_t turn = 0; turn < length; ++turn) {
      const int64_t position = is_reversed ? length - 1 - turn : turn;
      product.run(tile);
      for (int64_t row = 0; row < tile.rows; ++row) {
        advance(given.at(tile) + row * given.row_stride + position * given.strides[1],
                own.at(tile) + row * own.row_stride, state.at(tile) + row * state.row_stride,
                out.at(tile) + row * out.row_stride + position * out.strides[1]);
      }
    }
  }

 private:
  // An LSTM's state is its hidden values, and then its cell's.
  ALWAYS_INLINE void advance(const float* from_input, const float* from_state, float* kept, float* to) const {
    for (int64_t at = 0; at < width; at += kLanes) {
      const int lanes = lanes_at(at, width);
      const auto part = [&](const float* parts, int number) { return load(parts + number * width + at, lanes); };
      const auto gate = [&](int number) { return part(from_input, number) + part(from_state, number); };
      Floats hidden;
      if (is_lstm) {
        const Floats cell = sigmoid(gate(1)) * part(kept, 1) + sigmoid(gate(0)) * hyperbolic_tangent(gate(2));
        hidden = sigmoid(gate(3)) * hyperbolic_tangent(cell);
        store(kept + width + at, cell, lanes), store(to + width + at, cell, lanes);
      } else {
        const Floats fresh = hyperbolic_tangent(part(from_input, 2) + sigmoid(gate(0)) * part(from_state, 2));
        hidden = (part(kept, 0) - fresh) * sigmoid(gate(1)) + fresh;
      }
      store(kept + at, hidden, lanes), store(to + at, hidden, lanes);
    }
  }
};

}  // namespace
}  // namespace recexport
