// Combining the values along one dimension of a whole tensor.
#pragma once

#include "conversions.h"
#include "doubles.h"
#include "fold.h"
#include "reductions.h"
#include "strided.h"

namespace recexport {
namespace {

inline void softmax_of(const double* from, double* to, int64_t length, bool is_safe) {
  const double peak = total_of_run(from, length, -double(INFINITY), kGreater);
  if (is_safe && peak == -INFINITY) return void(std::fill_n(to, length, 0));
  for_each_vector(2 * length, [&](int64_t at, int lanes) {  // which count halves of elements
    const Doubles weights = exponential(Doubles(load(from + at / 2, lanes)) - peak);
    store(reinterpret_cast<float*>(to) + at, Floats(weights), lanes);
  });
  const double scale = 1 / total_of_run(to, length, 0., [](double x, double y) { return x + y; });
  for (int64_t at = 0; at < length; ++at) to[at] *= scale;
}

// A reduction, a scan or a softmax, whose result is in the source's compute type. The dimension is the last, unless
// "dim" says.
struct Fold : Call {
  Folding::Kind kind;
  int64_t source, value, given_dim;

  Fold(const Fields& fields, Scope& scope)
      : kind(Folding::Kind(fields["function"].choice({"sum", "prod", "amin", "amax", "cumsum", "cumprod", "cummin",
                                                      "cummax", "logcumsumexp", "softmax", "safe_softmax"}))),
        source(scope.value(fields["source"])), value(scope.value(fields["value"])),
        given_dim(fields.has("dim") ? fields["dim"].number() : -1) {}

  void run(Frame& frame) const override {
    const Tensor& from = frame.at(source);
    const int64_t dim = given_dim < 0 ? from.rank - 1 : given_dim;
    const bool is_softmax = kind >= Folding::softmax, is_extreme = kind == Folding::amin || kind == Folding::amax;
    if (dim < 0 || dim >= from.rank || is_complex(from.dtype) || (kind > Folding::cummax && !is_floating(from.dtype)) ||
        (is_softmax && dim + 1 < from.rank)) {
      damaged("the plan folds ", type_text(from));
    }
    const Folding how{kind, size_of(from, 0, dim), from.shape[dim], size_of(from, dim + 1, from.rank)};
    if (!how.length && is_extreme) bad_shapes("it takes an extreme of nothing");
    Tensor like = from;
    if (!is_compute_type(from.dtype)) like.dtype = is_floating(from.dtype) ? RECEXPORT_FLOAT32 : RECEXPORT_INT64;
    if (how.reduces()) std::copy(from.shape + dim + 1, from.shape + from.rank, like.shape + dim), --like.rank;
    char* const to = static_cast<char*>(frame.define(value, bounded(like)).data);
    if (!elements(like)) return;
    if (from.dtype == like.dtype) return compute(how, like.dtype, from.data, to);
    if (is_extreme && from.dtype == RECEXPORT_INT32) return widened_extremes<std::int32_t>(how, from, frame, to);
    if (is_extreme && from.dtype == RECEXPORT_UINT8) return widened_extremes<std::uint8_t>(how, from, frame, to);
    // Some blocks are widened at a time, so that they stay in cache.
    const int64_t block = how.length * how.inner, pitch = bytes_of(like) / how.outer;
    const int64_t most = std::clamp<int64_t>(2048 / std::max<int64_t>(block, 1), 1, how.outer);
    void* const wide = frame.temporary(vector_of(like.dtype, most * block)).data;
    for (int64_t first = 0; first < how.outer; first += most) {
      const Folding part{kind, std::min(most, how.outer - first), how.length, how.inner};
      const char* const narrow = static_cast<const char*>(from.data) + first * block * element_size(from.dtype);
      convert_quickly(narrow, from.dtype, wide, like.dtype, part.outer * block);
      compute(part, like.dtype, wide, to + first * pitch);
    }
  }

 private:
  template <class T>
  static void widened_extremes(const Folding& how, const Tensor& from, Frame& frame, void* to) {
    const Tensor found = frame.temporary(vector_of(from.dtype, how.outer * how.inner));
    fold_extremes<T>(how, from.data, found.data);
    convert_quickly(found.data, from.dtype, to, RECEXPORT_INT64, elements(found));
  }

  static void compute(const Folding& how, int dtype, const void* from, void* to) {
    if (dtype == RECEXPORT_UINT64 || how.kind == Folding::logcumsumexp) fold_on_any_cpu(how, dtype, from, to);
    else if (dtype == RECEXPORT_INT64) fold_arithmetic<int64_t>(how, from, to);
    else if (dtype == RECEXPORT_FLOAT32) of_floats<float>(how, from, to);
    else of_floats<double>(how, from, to);
  }

  template <class T>
  static void of_floats(const Folding& how, const void* from, void* to) {
    if (how.kind < Folding::softmax) return fold_arithmetic<T>(how, from, to);
    for (int64_t first = 0, end = how.outer * how.length; first < end; first += how.length) {
      softmax_of(static_cast<const T*>(from) + first, static_cast<T*>(to) + first, how.length,
                 how.kind == Folding::safe_softmax);
    }
  }
};

}  // namespace
}  // namespace recexport
