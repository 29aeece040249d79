// The tokens that a call works on: some of the places of a [samples, width] grid, in order.
#pragma once

#include "expression.h"

namespace recexport {
namespace {

class Tokens {
 public:
  // Without "places", every place is a token.
  struct Source {
    Expression width;
    int64_t places;

    Source(const Fields& fields, const Scope& scope)
        : width(fields["width"], scope), places(fields.has("places") ? scope.value(fields["places"]) : -1) {}
  };

  const int64_t samples, width;
  int64_t count;

  Tokens(const Source& source, int64_t samples, Frame& frame) : samples(samples), width(source.width(frame)) {
    count = elements(bounded({nullptr, RECEXPORT_BOOL, 2, {samples, width}}));
    if (source.places < 0) return;
    const Tensor& given = frame.indices(source.places, 1);
    if (given.dtype != RECEXPORT_INT64) damaged("the plan's tokens are not int64");
    places_ = static_cast<const int64_t*>(given.data);
    firsts_ = static_cast<int64_t*>(frame.temporary(vector_of(RECEXPORT_INT64, samples + 1)).data);
    int64_t sample = 0;
    for (int64_t at = 0, last = -1; at < given.shape[0]; last = places_[at++]) {
      if (places_[at] <= last || places_[at] >= count) damaged("the plan's tokens are out of order");
      while (places_[at] >= sample * width) firsts_[sample++] = at;
    }
    std::fill(firsts_ + sample, firsts_ + samples + 1, count = given.shape[0]);
  }

  int64_t first(int64_t sample) const { return firsts_ ? firsts_[sample] : sample * width; }
  int64_t length(int64_t sample) const { return first(sample + 1) - first(sample); }
  int64_t position(int64_t sample, int64_t token) const { return (firsts_ ? places_[token] : token) - sample * width; }

 private:
  const int64_t* places_ = nullptr;
  int64_t* firsts_ = nullptr;
};

// A row of floats for each token: a value's rows in order, or those that an index names. A negative index means zeros.
class TokenRows {
 public:
  struct Source {
    int64_t value, index;

    Source(const Fields& fields, const Scope& scope)
        : value(scope.value(fields["value"])), index(fields.has("index") ? scope.value(fields["index"]) : -1) {}
  };

  TokenRows(const Source& source, int64_t count, int64_t pitch, Frame& frame) : pitch_(pitch) {
    const Tensor& rows = frame.at(source.value);
    const int64_t held = rows.rank ? rows.shape[0] : 0;
    const bool fits = source.index < 0 ? held == count : frame.indices(source.index, 1).shape[0] == count;
    if (!fits || rows.dtype != RECEXPORT_FLOAT32 || elements(rows) % pitch || elements(rows) / pitch != held) {
      bad_shapes("it gives ", type_text(rows), " for ", count, " tokens");
    }
    data_ = static_cast<const float*>(rows.data);
    if (source.index < 0) return;
    index_ = &frame.at(source.index);
    for (int64_t at = 0; at < count; ++at) {
      if (const int64_t row = index_at(*index_, at); row >= 0) checked_index(row, held, false);
    }
    zeros_ = static_cast<float*>(std::memset(frame.temporary(vector_of(RECEXPORT_FLOAT32, pitch)).data, 0, 4 * pitch));
  }

  const float* operator[](int64_t token) const {
    const int64_t row = index_ ? index_at(*index_, token) : token;
    return row < 0 ? zeros_ : data_ + row * pitch_;
  }

 private:
  int64_t pitch_;
  const float *data_, *zeros_ = nullptr;
  const Tensor* index_ = nullptr;
};

}  // namespace
}  // namespace recexport
