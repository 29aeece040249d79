// Combining the values along one dimension of a whole tensor.
#pragma once

#include "fold.h"
#include "reductions.h"
#include "strided.h"

namespace recexport {
namespace {

// A reduction, a scan or a softmax. The dimension is the last, unless "dim" says.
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
    const bool is_softmax = kind >= Folding::softmax;
    if (dim < 0 || dim >= from.rank || !is_compute_type(from.dtype) ||
        (kind > Folding::cummax && !is_floating(from.dtype)) || (is_softmax && dim + 1 < from.rank)) {
      damaged("the plan folds ", type_text(from));
    }
    const Folding how{kind, size_of(from, 0, dim), from.shape[dim], size_of(from, dim + 1, from.rank)};
    if (!how.length && (kind == Folding::amin || kind == Folding::amax)) bad_shapes("it takes an extreme of nothing");
    Tensor like = from;
    if (how.reduces()) std::copy(from.shape + dim + 1, from.shape + from.rank, like.shape + dim), --like.rank;
    void* const to = frame.define(value, bounded(like)).data;
    if (!elements(like)) return;
    if (from.dtype == RECEXPORT_FLOAT32 && is_softmax) {
      for (int64_t first = 0, end = elements(like); first < end; first += how.length) {
        softmax_of(static_cast<const float*>(from.data) + first, static_cast<float*>(to) + first, how.length,
                   kind == Folding::safe_softmax);
      }
    } else if (from.dtype == RECEXPORT_FLOAT32 && kind <= Folding::cummax) {
      fold_arithmetic<float>(how, from.data, to);
    } else if (from.dtype == RECEXPORT_INT64) {
      fold_arithmetic<int64_t>(how, from.data, to);
    } else {
      fold_on_any_cpu(how, from.dtype, from.data, to);
    }
  }
};

}  // namespace
}  // namespace recexport
