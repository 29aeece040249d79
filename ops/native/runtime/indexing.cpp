// Reading and writing at indices that are values.
#include <functional>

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
    if (count == 1 && !is_row) {
      const auto walk_one =
          views[0].dtype == RECEXPORT_INT64 ? by_one_index<int64_t, Visit> : by_one_index<std::int32_t, Visit>;
      return for_each_run(loops, views, 3, [&](int64_t first) {
        walk_one(views, inner, first, length, sizes[0], strides[0] * width, wraps_, visit);
      });
    }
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
  // The commonest case. All that its loop needs is in registers, which a write through `visit` cannot change.
  template <class Number, class Visit>
  static void by_one_index(const Strided* views, int inner, int64_t first, int64_t length, int64_t size, int64_t pitch,
                           bool wraps, Visit visit) {
    const char *indices = views[0].data, *moved = views[1].data, *other = views[2].data;
    const int64_t steps[] = {views[0].strides[inner], views[1].strides[inner], views[2].strides[inner]};
    for (const int64_t end = first + length; first < end; ++first) {
      int64_t index = read<Number>(indices);
      if (__builtin_expect(std::uint64_t(index) >= std::uint64_t(size), 0)) index = checked_index(index, size, wraps);
      visit(moved + index * pitch, other, first, 1);
      indices += steps[0], moved += steps[1], other += steps[2];
    }
  }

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
    with_element(element_size(like.dtype), [&](auto zero) {
      indexes.walk(frame, like, source, nullptr, [out](const char* element, const char*, int64_t first, int64_t count) {
        copy_bytes(out + first * sizeof zero, element, count * sizeof zero);
      });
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
  std::optional<Result> filled;  // the copy's shape, where `source` is one element that stands for all

  Scatter(const Fields& fields, Scope& scope)
      : kind(Kind(fields["function"].choice({"set", "sum", "prod", "amin", "amax"}))),
        source(scope.value(fields["source"])), result(fields, scope), target(fields["target"], scope, result.rank()),
        updates(fields["updates"], scope, result.rank()), indexes(fields, scope, result.rank()) {
    fields.require(scope.value(fields["target"]["value"]) == result.value, "writes to another value than its own");
    fields.require(kind == set || is_compute_type(result.dtype), "combines no compute type");
    if (fields.has("filled")) filled.emplace(fields["filled"], scope);
  }

  void run(Frame& frame) const override {
    const Tensor &old = frame.at(source), like = result.like(frame);
    if (filled) fill(old, frame.define(result.value, filled->like(frame)));
    else convert(old.data, old.dtype, frame.define(result.value, old).data, old.dtype, elements(old));
    if (!elements(like)) return;
    const auto each_update = [&](auto write) {
      indexes.walk(frame, like, target, &updates, [=](const char* element, const char* update, int64_t, int64_t count) {
        write(const_cast<char*>(element), update, count);
      });
    };
    if (kind == set) {
      return with_element(element_size(like.dtype), [&](auto zero) {
        each_update([](char* to, const char* from, int64_t count) { std::memmove(to, from, count * sizeof zero); });
      });
    }
    with_compute_type(like.dtype, [&](auto zero) {
      using T = decltype(zero);
      const auto combine = [&](auto function) {
        each_update([=](char* elements, const char* given, int64_t count) {
          T* const to = reinterpret_cast<T*>(elements);
          for (int64_t i = 0; i < count; ++i) to[i] = T(function(to[i], reinterpret_cast<const T*>(given)[i]));
        });
      };
      if (kind == sum) combine([](Wrapping<T> x, Wrapping<T> y) { return x + y; });
      else if (kind == prod) combine([](Wrapping<T> x, Wrapping<T> y) { return x * y; });
      else if (kind == amin) combine([](T x, T y) { return x != x ? x : x < y ? x : y; });
      else combine([](T x, T y) { return x != x ? x : x > y ? x : y; });
    });
  }

  static void fill(const Tensor& element, const Tensor& out) {
    if (elements(element) != 1 || element.dtype != out.dtype) damaged("the plan fills with ", type_text(element));
    with_element(element_size(out.dtype), [&](auto zero) {
      const auto filler = read<decltype(zero)>(element.data);
      if (filler == zero) std::memset(out.data, 0, bytes_of(out));
      else std::fill_n(static_cast<decltype(zero)*>(out.data), elements(out), filler);
    });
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

  template <class T>
  void search(const Tensor& bounds, const Tensor& wanted, int64_t* to) const {
    const int64_t length = bounds.shape[1], count = wanted.shape[1];
    const auto each_key = [&](auto is_beyond) {
      for (int64_t row = 0; row < wanted.shape[0]; ++row, to += count) {
        const T* const own = static_cast<const T*>(bounds.data) + row * length;
        const T* const keys = static_cast<const T*>(wanted.data) + row * count;
        int64_t at = 0;
        for (; at + 4 <= count; at += 4) bisect<4>(own, length, keys + at, to + at, is_beyond);
        for (; at < count; ++at) bisect<1>(own, length, keys + at, to + at, is_beyond);
      }
    };
    is_right ? each_key(std::greater<T>()) : each_key(std::greater_equal<T>());
  }

  // These are torch's own steps, which decide what a NaN or an unsorted row gives. They take no branch, and several
  // keys take turns, since each step waits for the one before.
  template <int Keys, class T, class IsBeyond>
  static void bisect(const T* row, int64_t length, const T* keys, int64_t* to, IsBeyond is_beyond) {
    int64_t low[Keys] = {}, left[Keys];
    std::fill_n(left, Keys, length);
    const auto step = [&](int at, int64_t probed, bool may_move) {
      const int64_t half = left[at] >> 1, moves = may_move & !is_beyond(row[probed], keys[at]);
      low[at] += (half + 1) & -moves, left[at] = (left[at] - moves) >> 1;
    };
    for (int64_t most = length; most > 1; most >>= 1) {
      for (int at = 0; at < Keys; ++at) step(at, low[at] + (left[at] >> 1), true);
    }
    // Only by the last step can a key have no candidate left.
    for (int at = 0; at < Keys && length; ++at) step(at, std::min(low[at], length - 1), left[at] > 0);
    std::copy_n(low, Keys, to);
  }
};

}  // namespace

DEFINE_CALL(gather, Gather)
DEFINE_CALL(scatter, Scatter)
DEFINE_CALL(search_sorted, SearchSorted)

}  // namespace recexport
