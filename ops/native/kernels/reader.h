// The elements of a strided view in order, some at a time, in any type.
#pragma once

#include "conversions.h"
#include "strided.h"

namespace recexport {
namespace {

class Reader {
 public:
  // `like` must not be empty.
  void start(const Tensor& like, const Strided& view) {
    view_ = view, loops_ = merged(like, &view_, 1), size_ = element_size(view.dtype);
    inner_ = loops_.rank - 1, length_ = loops_.shape[inner_], stride_ = length_ > 1 ? view_.strides[inner_] : size_;
    std::fill_n(index_, loops_.rank, 0);
  }

  int dtype() const { return view_.dtype; }
  bool is_uniform() const { return !inner_ && !stride_; }

  // Takes the next elements where they lie, if they are neighbours. Else it is null.
  const char* in_place(int64_t count) {
    if (stride_ != size_ || count > length_ - index_[inner_]) return nullptr;
    const char* const found = view_.data;
    return advance(inner_, count), found;
  }

  void copy(char* to, int to_dtype, int64_t count) {
    if (to_dtype == view_.dtype) return collect(to, count);
    alignas(64) char collected[4096];
    const bool has_long_runs = stride_ == size_ && length_ >= 64;
    for (int64_t some; count; count -= some, to += some * element_size(to_dtype)) {
      some = std::min(count, has_long_runs ? length_ - index_[inner_] : int64_t(sizeof collected) / size_);
      const char* from = in_place(some);
      if (!from) collect(collected, some), from = collected;
      convert_quickly(from, view_.dtype, to, to_dtype, some);
    }
  }

 private:
  void advance(int dim, int64_t steps) {
    view_.data += steps * view_.strides[dim], index_[dim] += steps;
    for (; dim && index_[dim] == loops_.shape[dim]; index_[dim] = 0, ++index_[--dim]) {
      view_.data += view_.strides[dim - 1] - loops_.shape[dim] * view_.strides[dim];
    }
  }

  // As many whole runs at a time as lie in one matrix.
  void collect(char* to, int64_t count) {
    with_element(size_, [&](auto element) {
      auto* out = reinterpret_cast<decltype(element)*>(to);
      while (count) {
        const bool takes_runs = inner_ && !index_[inner_] && count >= length_;
        const int dim = inner_ - takes_runs;
        const int64_t steps = std::min(takes_runs ? count / length_ : count, loops_.shape[dim] - index_[dim]);
        const int64_t rows = takes_runs ? steps : 1, columns = takes_runs ? length_ : steps;
        copy_matrix(view_.data, view_.strides[dim], stride_, out, rows, columns);
        advance(dim, steps), out += rows * columns, count -= rows * columns;
      }
    });
  }

  template <class T>
  static void copy_matrix(const char* from, int64_t pitch, int64_t stride, T* to, int64_t rows, int64_t columns) {
    constexpr int64_t kSize = sizeof(T), kBlock = 8;
    const auto each_row = [&](auto copy) {
      for (int64_t row = 0; row < rows; ++row) copy(from + row * pitch, to + row * columns);
    };
    if (!stride) {
      each_row([=](const char* run, T* out) { std::fill_n(out, columns, read<T>(run)); });
    } else if (stride == kSize && columns >= kBlock) {
      each_row([=](const char* run, T* out) { std::memcpy(out, run, columns * kSize); });
    } else if (kSize == 4 && pitch == 4 && std::min(rows, columns) >= 4) {
      for (int64_t first = 0; first < rows; first += 2 * kLanes) {  // the result's lines stay in cache until full
        transpose(reinterpret_cast<const float*>(from) + first, stride / 4,
                  reinterpret_cast<float*>(to) + first * columns, columns, columns,
                  std::min<int64_t>(2 * kLanes, rows - first));
      }
    } else {
      // Several rows go together, so that a transposed source's lines are used up.
      for (; rows >= kBlock; rows -= kBlock, from += kBlock * pitch, to += kBlock * columns) {
        for (int64_t at = 0; at < columns; ++at) {
          UNROLL
          for (int row = 0; row < kBlock; ++row) to[row * columns + at] = read<T>(from + row * pitch + at * stride);
        }
      }
      each_row([=](const char* run, T* out) {
        for (int64_t at = 0; at < columns; ++at) out[at] = read<T>(run + at * stride);
      });
    }
  }

  Strided view_;  // its data is at the next element
  Tensor loops_;
  int inner_;
  int64_t size_, length_, stride_, index_[RECEXPORT_MAX_RANK];
};

}  // namespace
}  // namespace recexport
