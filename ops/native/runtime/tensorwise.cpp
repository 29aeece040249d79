#include "tensorwise.h"

#include <numeric>

#include "strided.h"

namespace recexport {
namespace {

// start, start + step, and so on, in int64. With no dimensions, it is a size as a value.
struct Arange : Call {
  Result result;
  Expression start, step;

  Arange(const Fields& fields, Scope& scope)
      : result(fields, scope), start(fields["start"], scope), step(fields["step"], scope) {
    fields.require(result.dtype == RECEXPORT_INT64, "is not of int64");
  }

  void run(Frame& frame) const override {
    const std::uint64_t first = start(frame), distance = step(frame);
    const Tensor& out = frame.define(result.value, result.like(frame));
    for (int64_t at = 0, count = elements(out); at < count; ++at)
      static_cast<std::uint64_t*>(out.data)[at] = first + at * distance;
  }
};

struct Concat : Call {
  int64_t value, dim;
  std::vector<int64_t> parts;

  Concat(const Fields& fields, Scope& scope)
      : value(scope.value(fields["value"])), dim(fields["dim"].index(RECEXPORT_MAX_RANK)) {
    for (const Fields& each : fields["parts"].list()) parts.push_back(scope.value(each));
    fields.require(!parts.empty(), "has no parts");
  }

  void run(Frame& frame) const override {
    Tensor like = frame.at(parts[0]);
    int64_t total = 0, outer = 1;
    for (int64_t number : parts) {
      const Tensor& part = frame.at(number);
      like.shape[dim] = part.shape[dim];
      if (dim >= like.rank || part.dtype != like.dtype || !same_shape(part, like)) {
        bad_input("the batch does not fit the model's shapes: it joins ", type_text(part), " to ", type_text(like));
      }
      total = std::min(total + part.shape[dim], kLargest);
    }
    like.shape[dim] = total;
    char* to = static_cast<char*>(frame.define(value, bounded(like)).data);
    if (!elements(like)) return;
    for (int at = 0; at < dim; ++at) outer *= like.shape[at];
    const int64_t pitch = bytes_of(like) / outer;
    for (int64_t number : parts) {
      const Tensor& part = frame.at(number);
      const int64_t bytes = bytes_of(part) / outer;
      for (int64_t row = 0; bytes && row < outer; ++row)
        std::memcpy(to + row * pitch, static_cast<char*>(part.data) + row * bytes, bytes);
      to += bytes;
    }
  }
};

// Reads a view, moved along further dimensions by views of indices.
struct Gather : Call {
  struct Index {
    Operand indices;
    Expression size, stride;  // of the dimension that they index
  };
  Result result;
  Operand source;
  std::vector<Index> indexes;
  bool wraps;  // whether a negative index counts from the end

  Gather(const Fields& fields, Scope& scope)
      : result(fields, scope), source(fields["source"], scope, result.rank(), true), wraps(fields["wraps"].flag()) {
    for (const Fields& each : fields["indexes"].list()) {
      indexes.push_back({{each, scope, result.rank()}, {each["size"], scope}, {each["stride"], scope}});
    }
    fields.require(indexes.size() <= RECEXPORT_MAX_RANK, "has too many indexes");
  }

  void run(Frame& frame) const override {
    const Tensor like = result.like(frame);
    if (!elements(like)) return void(frame.define(result.value, like));
    const int count = int(indexes.size());
    const int64_t width = element_size(like.dtype);
    Strided views[RECEXPORT_MAX_RANK + 1];
    int64_t sizes[RECEXPORT_MAX_RANK], strides[RECEXPORT_MAX_RANK], beyond = 0;
    for (int at = 0; at < count; ++at) {
      views[at] = indexes[at].indices.over(like, frame);
      sizes[at] = indexes[at].size(frame), strides[at] = indexes[at].stride(frame);
      if (sizes[at] <= 0) bad_input("the batch does not fit the model's shapes or indices: it indexes an empty tensor");
      if (!is_index(views[at].dtype) || strides[at] < 0 || sizes[at] > kLargest) damaged("the plan has a bad index");
      beyond += times(sizes[at] - 1, strides[at]);
    }
    Strided& from = views[count] = source.over(like, frame, beyond);
    if (from.dtype != like.dtype) damaged("the plan gathers another type than it reads");
    char* const out = static_cast<char*>(frame.define(result.value, like).data);

    const Tensor loops = merged(like, views, count + 1);
    const int inner = loops.rank - 1;
    const bool is_row = from.strides[inner] == width &&
                        std::all_of(views, views + count, [&](auto& view) { return !view.strides[inner]; });
    const int64_t length = loops.shape[inner], together = is_row ? length : 1;
    for_each_run(loops, views, count + 1, [&](int64_t first) {
      for (int64_t i = 0; i < length; i += together) {
        int64_t offset = 0;
        for (int at = 0; at < count; ++at) {
          const char* const place = views[at].data + i * views[at].strides[inner];
          const int64_t index = views[at].dtype == RECEXPORT_INT64 ? read<int64_t>(place) : read<std::int32_t>(place);
          if (index >= sizes[at] || index < -sizes[at] * wraps) {
            bad_input("the batch does not fit the model's shapes or indices: index ", index,
                      " is outside a dimension of ", sizes[at]);
          }
          offset += (index + (index < 0) * sizes[at]) * strides[at];
        }
        const char* const element = from.data + i * from.strides[inner] + offset * width;
        if (together * width == 4) std::memcpy(out + (first + i) * width, element, 4);
        else std::memcpy(out + (first + i) * width, element, together * width);
      }
    });
  }
};

// Combines each row of the last dimension: into one value, or into a running total for each element.
struct Fold : Call {
  enum Kind { sum, amin, amax, cumsum } kind;
  int64_t source, value;

  Fold(const Fields& fields, Scope& scope)
      : kind(Kind(fields["function"].choice({"sum", "amin", "amax", "cumsum"}))), source(scope.value(fields["source"])),
        value(scope.value(fields["value"])) {}

  void run(Frame& frame) const override {
    const Tensor& from = frame.at(source);
    const bool is_float = kind == cumsum && from.dtype == RECEXPORT_FLOAT32;
    if (!from.rank || (from.dtype != RECEXPORT_INT64 && !is_float)) damaged("the plan folds ", type_text(from));
    const int64_t length = from.shape[from.rank - 1];
    if (!length && (kind == amin || kind == amax))
      bad_input("the batch does not fit the model's shapes: it takes an extreme of nothing");
    Tensor like = from;
    like.rank -= kind != cumsum;
    void* const to = frame.define(value, bounded(like)).data;
    if (is_float) return accumulate<float, double>(from, length, to);  // as torch does
    if (kind == cumsum) return accumulate<int64_t, std::uint64_t>(from, length, to);
    for (int64_t row = 0, rows = elements(like); row < rows; ++row) {
      const int64_t *const first = static_cast<const int64_t*>(from.data) + row * length, *const end = first + length;
      static_cast<int64_t*>(to)[row] = kind == sum    ? int64_t(std::accumulate(first, end, std::uint64_t(0)))
                                       : kind == amin ? *std::min_element(first, end)
                                                      : *std::max_element(first, end);
    }
  }

  template <class T, class Total>
  static void accumulate(const Tensor& from, int64_t length, void* to) {
    for (int64_t first = 0, count = elements(from); first < count; first += length) {
      Total total = 0;
      for (int64_t at = first; at < first + length; ++at)
        static_cast<T*>(to)[at] = T(total += static_cast<const T*>(from.data)[at]);
    }
  }
};

// Refuses a request unless a Boolean value is true throughout.
struct Require : Call {
  int64_t source;
  std::string message;

  Require(const Fields& fields, Scope& scope)
      : source(scope.value(fields["source"])), message(fields["message"].word()) {}

  void run(Frame& frame) const override {
    const Tensor& holds = frame.at(source);
    if (holds.dtype != RECEXPORT_BOOL) damaged("the plan requires ", type_text(holds));
    if (elements(holds) && std::memchr(holds.data, 0, elements(holds))) bad_input(message);
  }
};

}  // namespace

std::unique_ptr<Call> tensorwise_call(const std::string& name, const Fields& fields, Scope& scope) {
  if (name == "elementwise") return elementwise_call(fields, scope);
  if (name == "top_k") return top_k_call(fields, scope);
  if (name == "arange") return std::make_unique<Arange>(fields, scope);
  if (name == "concat") return std::make_unique<Concat>(fields, scope);
  if (name == "gather") return std::make_unique<Gather>(fields, scope);
  if (name == "fold") return std::make_unique<Fold>(fields, scope);
  if (name == "require") return std::make_unique<Require>(fields, scope);
  return nullptr;
}

}  // namespace recexport
