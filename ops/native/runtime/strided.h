// Views of whole tensors, whose sizes and strides depend on the request.
#pragma once

#include "expression.h"

namespace recexport {

// A view as one call sees it. It has a stride, in bytes, for each dimension of the call's shape.
struct Strided {
  const char* data;
  int dtype;
  int64_t strides[RECEXPORT_MAX_RANK];
};

inline std::vector<Expression> expressions_from(const Fields& fields, const Scope& scope) {
  std::vector<Expression> found;
  for (const Fields& each : fields.list()) found.emplace_back(each, scope);
  fields.require(found.size() <= RECEXPORT_MAX_RANK, "has too many dimensions");
  return found;
}

// The value that a call defines.
class Result {
 public:
  Result(const Fields& fields, const Scope& scope)
      : value(scope.value(fields["value"])), dtype(dtype_from(fields["dtype"])),
        shape_(expressions_from(fields["shape"], scope)) {}

  int rank() const { return int(shape_.size()); }
  Tensor like(const Frame& frame) const {
    Tensor found{nullptr, dtype, rank(), {}};
    for (int dim = 0; dim < found.rank; ++dim) found.shape[dim] = shape_[dim](frame);
    return bounded(found);
  }

  const int64_t value;
  const int dtype;

 private:
  std::vector<Expression> shape_;
};

class Operand {
 public:
  // A constant that `is_table` is read where it lies.
  Operand(const Fields& fields, Scope& scope, int rank, bool is_table = false)
      : offset_(fields["offset"], scope), strides_(expressions_from(fields["strides"], scope)) {
    fields.require(int(strides_.size()) == rank, "does not fit its call's shape");
    if (fields.has("value")) {
      value_ = scope.value(fields["value"]);
    } else if (is_table) {
      constant_ = scope.constants.in_place(fields["constant"]);
    } else {
      constant_ = scope.constants.copy(fields["constant"]);
    }
  }

  // Proves that the view, and `beyond` more elements, stay inside the tensor. `like` must not be empty.
  Strided over(const Tensor& like, const Frame& frame, int64_t beyond = 0) const {
    const Tensor& whole = value_ < 0 ? constant_.tensor : frame.at(value_);
    const int64_t offset = offset_(frame), size = element_size(whole.dtype), count = elements(whole);
    Strided view{nullptr, whole.dtype, {}};
    bool fits = offset >= 0 && offset < count;
    int64_t last = fits ? offset + beyond : 0;
    for (int dim = 0; dim < like.rank && fits; ++dim) {
      const int64_t stride = like.shape[dim] > 1 ? strides_[dim](frame) : 0;
      fits = stride >= 0 && stride <= count / std::max<int64_t>(like.shape[dim] - 1, 1);
      if (fits) last += stride * (like.shape[dim] - 1), view.strides[dim] = stride * size;
    }
    if (!fits || last >= count) {
      bad_shapes(type_text(whole), " has no view of ", shape_text(like));
    }
    view.data = static_cast<const char*>(whole.data) + offset * size;
    return view;
  }

 private:
  int64_t value_ = -1;
  Stored constant_;
  Expression offset_;
  std::vector<Expression> strides_;
};

// Joins the dimensions of a shape wherever all of its views allow. At least one is left.
inline Tensor merged(const Tensor& like, Strided* views, int count) {
  Tensor loops{nullptr, like.dtype, 0, {1}};
  for (int dim = 0; dim < like.rank; ++dim) {
    const int64_t size = like.shape[dim];
    if (size == 1) continue;
    const auto follows = [&](const Strided& view) { return view.strides[loops.rank - 1] == size * view.strides[dim]; };
    if (loops.rank && std::all_of(views, views + count, follows)) loops.shape[loops.rank - 1] *= size;
    else loops.shape[loops.rank++] = size;
    for (int at = 0; at < count; ++at) views[at].strides[loops.rank - 1] = views[at].strides[dim];
  }
  loops.rank = std::max(loops.rank, 1);
  return loops;
}

// Calls `visit(first)` for each run of the last loop, with the views' data at its start. `first` counts elements.
template <class Visit>
void for_each_run(const Tensor& loops, Strided* views, int count, Visit visit) {
  int64_t index[RECEXPORT_MAX_RANK] = {};
  for (int64_t first = 0;; first += loops.shape[loops.rank - 1]) {
    visit(first);
    int dim = loops.rank - 2;
    for (; dim >= 0 && ++index[dim] == loops.shape[dim]; index[dim--] = 0) {
      for (int at = 0; at < count; ++at) views[at].data -= (loops.shape[dim] - 1) * views[at].strides[dim];
    }
    if (dim < 0) return;
    for (int at = 0; at < count; ++at) views[at].data += views[at].strides[dim];
  }
}

}  // namespace recexport
