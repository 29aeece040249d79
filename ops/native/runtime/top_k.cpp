// The k best of each row. It makes the moves that torch's kernel makes, so that ties come out in eager's order.
// A `stable` one keeps ties in their own order, as a stable sort and argmax do. Rows of up to `introsort` elements get
// the order of std::sort instead, as in torch's other sorts.
#include <cmath>
#include <functional>

#include "calls.h"
#include "radix_sort.h"
#include "strided.h"

namespace recexport {
namespace {

constexpr int64_t kBlock = 32, kElementsPerThread = 50'000;

class TopK : public Call {
 public:
  TopK(const Fields& fields, Scope& scope)
      : source_(scope.value(fields["source"])), values_(scope.value(fields["values"])),
        indices_(scope.value(fields["indices"])), k_(fields["k"], scope), largest_(fields["largest"].flag()),
        sorted_(fields["sorted"].flag()), stable_(fields.has("stable") && fields["stable"].flag()),
        takes_nan_(fields.has("takes_nan") && fields["takes_nan"].flag()),
        introsort_(fields.has("introsort") ? fields["introsort"].number(0, INT64_MAX) : 0) {}

  void run(Frame& frame) const override {
    const Tensor& source = frame.at(source_);
    if (!source.rank) damaged("the plan takes the top of ", type_text(source));
    Tensor like = source;
    const int64_t length = source.shape[source.rank - 1], k = like.shape[like.rank - 1] = k_(frame);
    if (k < 0 || k > length) bad_shapes("it takes the top ", k, " of ", length);
    void* const values = frame.define(values_, like).data;
    like.dtype = RECEXPORT_INT64;
    auto* const indices = static_cast<int64_t*>(frame.define(indices_, like).data);
    if (!elements(like)) return;
    with_compute_type(source.dtype,
                      [&](auto zero) { select<decltype(zero)>(frame, source, length, k, values, indices); });
  }

 private:
  // NaN counts as the largest.
  template <class T>
  static bool above(T a, T b) {
    return (a != a && b == b) || a > b;
  }

  bool is_few(int64_t k, int64_t length) const { return !takes_nan_ && k * 64 <= length; }

  template <class T>
  void select(Frame& frame, const Tensor& source, int64_t length, int64_t k, void* values, int64_t* indices) const {
    const bool is_introsort = length <= introsort_;
    const bool is_extreme = takes_nan_ && k == 1, sorts_all = stable_ && !takes_nan_ && k == length;
    const int64_t rows = elements(source) / length;
    const int64_t room = sorts_all ? 2 * length : is_extreme || (is_few(k, length) && !is_introsort) ? k + 1 : length;
    const int shares = int(std::clamp<int64_t>(
        std::min(rows, elements(source) / (kElementsPerThread * frame.team.min_work_factor)), 1, frame.team.size));
    auto* const entries = static_cast<Entry<T>*>(frame.temporary(vector_of(RECEXPORT_INT64, 2 * room * shares)).data);
    const auto work = [&](int share) {
      Entry<T>* const best = entries + share * room;
      for (int64_t row = rows * share / shares; row < rows * (share + 1) / shares; ++row) {
        const T* const from = static_cast<const T*>(source.data) + row * length;
        if (is_extreme) {
          *best = largest_ ? extreme_of<true>(from, length) : extreme_of<false>(from, length);
        } else if (!sorts_all || !sort_by_bytes(from, length, is_introsort, best)) {
          if (is_introsort) largest_ ? sort_row<true>(from, length, k, best) : sort_row<false>(from, length, k, best);
          else largest_ ? select_row<true>(from, length, k, best) : select_row<false>(from, length, k, best);
        }
        for (int64_t at = 0; at < k; ++at) {
          static_cast<T*>(values)[row * k + at] = best[at].value, indices[row * k + at] = best[at].index;
        }
      }
    };
    if (shares == 1) work(0);
    else frame.team.run(shares, work);
  }

  // The first NaN, or else the first extreme. No branch of the first loop depends on the values.
  template <bool Largest, class T>
  static Entry<T> extreme_of(const T* row, int64_t length) {
    const auto better = [](T x, T y) { return (Largest ? x > y : x < y) ? x : y; };
    T parts[4] = {row[0], row[0], row[0], row[0]};
    bool has_nan = false;
    int64_t at = 0;
    for (; at + 4 <= length; at += 4) {
      for (int part = 0; part < 4; ++part) parts[part] = better(parts[part], row[at + part]);
      if constexpr (std::is_floating_point_v<T>) {
        has_nan |= std::isunordered(row[at], row[at + 1]), has_nan |= std::isunordered(row[at + 2], row[at + 3]);
      }
    }
    T best = better(better(parts[0], parts[1]), better(parts[2], parts[3]));
    for (; at < length; ++at) best = better(best, row[at]), has_nan |= row[at] != row[at];
    // The last is left out of the search, so that it ends inside the row even if a caller writes to that meanwhile.
    const T* const found = has_nan ? std::find_if(row, row + length - 1, [](T x) { return x != x; })
                                   : std::find(row, row + length - 1, best);
    return {*found, found - row};
  }

  // Without a tie, std::sort gives the same. Integers mostly have one.
  template <class T>
  bool sort_by_bytes(const T* row, int64_t length, bool is_introsort, Entry<T>* best) const {
    if ((is_introsort && std::is_integral_v<T>) || !radix_sort(row, length, largest_, best, best + length))
      return false;
    const auto ties = [](const Entry<T>& a, const Entry<T>& b) { return sort_key(a.value) == sort_key(b.value); };
    return !is_introsort || std::adjacent_find(best, best + length, ties) == best + length;
  }

  // The first `count` of a stable sort.
  template <bool Largest, class T>
  static void insert_best(const T* row, int64_t length, int64_t count, Entry<T>* best) {
    for (int64_t at = 0; at < length; ++at) {
      const T value = row[at];
      if (at >= count && (Largest ? value <= best[count - 1].value : value >= best[count - 1].value)) continue;
      const auto passes = [&](int64_t place) {
        return Largest ? above(value, best[place].value) : above(best[place].value, value);
      };
      if (at >= count && !passes(count - 1)) continue;  // one of them is a NaN
      int64_t place = std::min(at, count - 1);
      for (; place && passes(place - 1); --place) best[place] = best[place - 1];
      best[place] = {value, at};
    }
  }

  template <bool Largest, class T>
  void select_row(const T* row, int64_t length, int64_t k, Entry<T>* best) const {
    const auto before = [&](const Entry<T>& a, const Entry<T>& b) {
      const T high = Largest ? a.value : b.value, low = Largest ? b.value : a.value;
      return above(high, low) || (stable_ && a.index < b.index && !above(low, high));
    };
    const bool is_short = k <= kBlock && 8 * k <= length && !is_few(k, length) && !takes_nan_;
    if (is_short && sorted_ && (stable_ || std::is_floating_point_v<T>)) {
      // Without a tie among the first k + 1, every method gives the same. Integers mostly have one.
      insert_best<Largest>(row, length, k + 1, best);
      if (std::adjacent_find(best, best + k + 1, std::not_fn(before)) == best + k + 1) return;
    }
    for (int64_t at = 0; at < (is_few(k, length) ? k : length); ++at) best[at] = {row[at], at};
    if (takes_nan_ || (stable_ && k == length)) {
      // torch's argmin takes a NaN too.
      const auto first = [&](const Entry<T>& a, const Entry<T>& b) {
        return takes_nan_ && (a.value != a.value || b.value != b.value) ? above(a.value, b.value) : before(a, b);
      };
      return std::stable_sort(best, best + length, first);
    }
    if (!is_few(k, length)) {
      std::nth_element(best, best + k - 1, best + length, before);
      if (sorted_) std::sort(best, best + k - 1, before);
      return;
    }
    std::make_heap(best, best + k, before);
    for (int64_t first = k; first < length; first += kBlock) {
      const int64_t end = std::min(first + kBlock, length);
      const T worst = best[0].value;
      int may_enter = 0;  // most blocks hold none that does, which vectors can tell
      for (int64_t at = first; at < end; ++at) may_enter |= !(Largest ? row[at] <= worst : row[at] >= worst);
      for (int64_t at = first; may_enter && at < end; ++at) {
        if (best[k] = {row[at], at}; before(best[k], best[0])) std::pop_heap(best, best + k + 1, before);
      }
    }
    std::sort_heap(best, best + k, before);
  }

  template <bool Largest, class T>
  void sort_row(const T* row, int64_t length, int64_t k, Entry<T>* best) const {
    const auto before = [](const Entry<T>& a, const Entry<T>& b) {
      return Largest ? above(a.value, b.value) : above(b.value, a.value);
    };
    if (2 * k < length) {  // without a tie among the first k + 1, every sort starts alike
      select_row<Largest>(row, length, k + 1, best);
      if (std::adjacent_find(best, best + k + 1, std::not_fn(before)) == best + k + 1) return;
    }
    for (int64_t at = 0; at < length; ++at) best[at] = {row[at], at};
    std::sort(best, best + length, before);
  }

  int64_t source_, values_, indices_;
  Expression k_;
  bool largest_, sorted_, stable_, takes_nan_;
  int64_t introsort_;
};

}  // namespace

DEFINE_CALL(top_k, TopK)

}  // namespace recexport
