// Sorting the rows of a matrix, as `unique` along a dimension needs.
#include <numeric>

#include "calls.h"

namespace recexport {
namespace {

struct RowOrder : Call {
  int64_t value, source;

  RowOrder(const Fields& fields, Scope& scope)
      : value(scope.value(fields["value"])), source(scope.value(fields["source"])) {}

  void run(Frame& frame) const override {
    const Tensor& rows = frame.at(source);
    if (rows.rank != 2 || (rows.dtype != RECEXPORT_INT64 && rows.dtype != RECEXPORT_FLOAT64)) {
      damaged("the plan orders the rows of ", type_text(rows));
    }
    const Tensor& out = frame.define(value, bounded(vector_of(RECEXPORT_INT64, rows.shape[0])));
    auto* const order = static_cast<int64_t*>(out.data);
    rows.dtype == RECEXPORT_INT64 ? sort<int64_t>(rows, order) : sort<double>(rows, order);
  }

  template <class T>
  static void sort(const Tensor& rows, int64_t* order) {
    const int64_t count = rows.shape[0], width = rows.shape[1];
    const auto row = [&](int64_t at) { return static_cast<const T*>(rows.data) + at * width; };
    const auto below = [](T a, T b) { return a < b || (a == a && b != b); };  // NaN counts as the largest
    std::iota(order, order + count, 0);
    std::stable_sort(order, order + count, [&](int64_t a, int64_t b) {
      return std::lexicographical_compare(row(a), row(a + 1), row(b), row(b + 1), below);
    });
  }
};

}  // namespace

DEFINE_CALL(row_order, RowOrder)

}  // namespace recexport
