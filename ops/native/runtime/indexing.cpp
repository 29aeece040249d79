// Reading and writing at indices that are values.
#include "calls.h"
#include "strided.h"

namespace recexport {
namespace {

// Views of indices, each of which moves another view along one more dimension.
class Indexes {
 public:
  Indexes(const Fields& fields, Scope& scope, int rank) : wraps_(fields["wraps"].flag()) {
    for (const Fields& each : fields["indexes"].list()) {
      indexes_.push_back({{each, scope, rank}, {each["size"], scope}, {each["stride"], scope}});
    }
    fields.require(indexes_.size() <= RECEXPORT_MAX_RANK, "has too many indexes");
  }

  // Calls `visit(element, other, first, count)` for the elements of `like` in order, `count` neighbours at a time.
  // `element` is in `indexed`, and `other` in the plain view, if there is one.
  template <class Visit>
  void walk(const Frame& frame, const Tensor& like, const Operand& indexed, const Operand* plain, Visit visit) const {
    const int count = int(indexes_.size());
    Strided views[RECEXPORT_MAX_RANK + 2];
    int64_t sizes[RECEXPORT_MAX_RANK], strides[RECEXPORT_MAX_RANK], beyond = 0;
    for (int at = 0; at < count; ++at) {
      views[at] = indexes_[at].indices.over(like, frame);
      sizes[at] = indexes_[at].size(frame), strides[at] = indexes_[at].stride(frame);
      if (sizes[at] <= 0) bad_input("the batch does not fit the model's shapes or indices: it indexes an empty tensor");
      if (!is_index(views[at].dtype) || strides[at] < 0 || sizes[at] > kLargest) damaged("the plan has a bad index");
      beyond += times(sizes[at] - 1, strides[at]);
    }
    Strided& moved = views[count] = indexed.over(like, frame, beyond);
    Strided& other = views[count + 1] = plain ? plain->over(like, frame) : moved;
    if (moved.dtype != like.dtype || other.dtype != like.dtype) damaged("the plan indexes another type than it says");

    const Tensor loops = merged(like, views, count + 2);
    const int inner = loops.rank - 1;
    const int64_t width = element_size(like.dtype);
    const bool is_row = moved.strides[inner] == width && other.strides[inner] == width &&
                        std::all_of(views, views + count, [&](auto& view) { return !view.strides[inner]; });
    const int64_t length = loops.shape[inner], together = is_row ? length : 1;
    for_each_run(loops, views, count + 2, [&](int64_t first) {
      for (int64_t i = 0; i < length; i += together) {
        int64_t offset = 0;
        for (int at = 0; at < count; ++at) {
          const char* const place = views[at].data + i * views[at].strides[inner];
          const int64_t index = views[at].dtype == RECEXPORT_INT64 ? read<int64_t>(place) : read<std::int32_t>(place);
          offset += checked_index(index, sizes[at], wraps_) * strides[at];
        }
        visit(moved.data + i * moved.strides[inner] + offset * width, other.data + i * other.strides[inner], first + i,
              together);
      }
    });
  }

 private:
  struct Index {
    Operand indices;
    Expression size, stride;  // of the dimension that they index
  };
  std::vector<Index> indexes_;
  bool wraps_;  // whether a negative index counts from the end
};

struct Gather : Call {
  Result result;
  Operand source;
  Indexes indexes;

  Gather(const Fields& fields, Scope& scope)
      : result(fields, scope), source(fields["source"], scope, result.rank(), true),
        indexes(fields, scope, result.rank()) {}

  void run(Frame& frame) const override {
    const Tensor like = result.like(frame);
    char* const out = static_cast<char*>(frame.define(result.value, like).data);
    if (!elements(like)) return;
    const int64_t width = element_size(like.dtype);
    indexes.walk(frame, like, source, nullptr, [&](const char* element, const char*, int64_t first, int64_t count) {
      copy_bytes(out + first * width, element, count * width);
    });
  }
};

// A copy of `source`, with updates written into it or combined with it, in order. `target` is a view of that copy.
struct Scatter : Call {
  enum Kind { set, sum, prod, amin, amax } kind;
  int64_t source;
  Result result;  // its shape is that of the updates
  Operand target, updates;
  Indexes indexes;

  Scatter(const Fields& fields, Scope& scope)
      : kind(Kind(fields["function"].choice({"set", "sum", "prod", "amin", "amax"}))),
        source(scope.value(fields["source"])), result(fields, scope), target(fields["target"], scope, result.rank()),
        updates(fields["updates"], scope, result.rank()), indexes(fields, scope, result.rank()) {
    fields.require(scope.value(fields["target"]["value"]) == result.value, "writes to another value than its own");
    fields.require(kind == set || is_compute_type(result.dtype), "combines no compute type");
  }

  void run(Frame& frame) const override {
    const Tensor &old = frame.at(source), like = result.like(frame);
    convert(old.data, old.dtype, frame.define(result.value, old).data, old.dtype, elements(old));
    if (!elements(like)) return;
    const auto each_update = [&](auto write) {
      indexes.walk(frame, like, target, &updates, [&](const char* element, const char* update, int64_t, int64_t count) {
        write(const_cast<char*>(element), update, count);
      });
    };
    if (kind == set) {
      const int64_t width = element_size(like.dtype);
      return each_update([&](char* to, const char* from, int64_t count) { std::memmove(to, from, count * width); });
    }
    with_compute_type(like.dtype, [&](auto zero) {
      each_update([&](char* to, const char* from, int64_t count) { combine<decltype(zero)>(to, from, count); });
    });
  }

  template <class T>
  void combine(char* elements, const char* given, int64_t count) const {
    T* const to = reinterpret_cast<T*>(elements);
    const auto each = [&](auto function) {
      for (int64_t i = 0; i < count; ++i) to[i] = T(function(to[i], reinterpret_cast<const T*>(given)[i]));
    };
    if (kind == sum) each([](Wrapping<T> x, Wrapping<T> y) { return x + y; });
    else if (kind == prod) each([](Wrapping<T> x, Wrapping<T> y) { return x * y; });
    else if (kind == amin) each([](T x, T y) { return x < y || x != x ? x : y; });
    else each([](T x, T y) { return x > y || x != x ? x : y; });
  }
};

// For each of the last dimension's keys, how many of the same row's sorted values are below it, or not above it.
struct SearchSorted : Call {
  int64_t sorted, keys, value;
  bool is_right;

  SearchSorted(const Fields& fields, Scope& scope)
      : sorted(scope.value(fields["sorted"])), keys(scope.value(fields["keys"])), value(scope.value(fields["value"])),
        is_right(fields["right"].flag()) {}

  void run(Frame& frame) const override {
    const Tensor &bounds = frame.at(sorted), &wanted = frame.at(keys);
    if (bounds.rank != 2 || wanted.rank != 2 || bounds.shape[0] != wanted.shape[0] || bounds.dtype != wanted.dtype) {
      bad_shapes("it seeks ", type_text(wanted), " in ", type_text(bounds));
    }
    Tensor like = wanted;
    like.dtype = RECEXPORT_INT64;
    auto* const to = static_cast<int64_t*>(frame.define(value, like).data);
    with_compute_type(bounds.dtype, [&](auto zero) { search<decltype(zero)>(bounds, wanted, to); });
  }

  // These are torch's own steps, which decide what a NaN or an unsorted row gives.
  template <class T>
  void search(const Tensor& bounds, const Tensor& wanted, int64_t* to) const {
    for (int64_t at = 0, count = elements(wanted); at < count; ++at) {
      const T *row = static_cast<const T*>(bounds.data) + at / wanted.shape[1] * bounds.shape[1],
              key = static_cast<const T*>(wanted.data)[at];
      int64_t low = 0, high = bounds.shape[1];
      while (low < high) {
        const int64_t middle = low + (high - low) / 2;
        if (is_right ? row[middle] > key : row[middle] >= key) high = middle;
        else low = middle + 1;
      }
      to[at] = low;
    }
  }
};

}  // namespace

DEFINE_CALL(gather, Gather)
DEFINE_CALL(scatter, Scatter)
DEFINE_CALL(search_sorted, SearchSorted)

}  // namespace recexport
