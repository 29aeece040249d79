// A function of up to three broadcast views, computed in int64 or in float32. Without one, a copy.
#include "strided.h"
#include "tensorwise.h"

namespace recexport {
namespace {

constexpr int64_t kChunk = 256;
enum Kind {
  copy,
  add,
  sub,
  mul,
  div,
  floor_div,
  remainder,
  minimum,
  maximum,
  eq,
  ne,
  lt,
  le,
  bit_and,
  bit_or,
  bit_xor,
  where
};

template <class T>
void collect(const char* from, int64_t stride, void* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(static_cast<T*>(to) + i, from + i * stride, sizeof(T));
}

// Up to a chunk of strided elements, in another type.
void load(const char* from, int64_t stride, int from_dtype, void* to, int to_dtype, int64_t count) {
  const int64_t size = element_size(from_dtype);
  if (stride == size) return convert(from, from_dtype, to, to_dtype, count);
  alignas(8) char collected[kChunk * 8];
  void* const into = from_dtype == to_dtype ? to : collected;
  if (size == 8) collect<int64_t>(from, stride, into, count);
  else if (size == 4) collect<std::int32_t>(from, stride, into, count);
  else if (size == 2) collect<std::int16_t>(from, stride, into, count);
  else collect<char>(from, stride, into, count);
  if (into != to) convert(collected, from_dtype, to, to_dtype, count);
}

// Rounds as `kind` says. As in torch, the least integer over -1 wraps.
int64_t divided(Kind kind, int64_t a, int64_t b) {
  if (b == 0) bad_input("the batch makes the model divide an integer by zero");
  if (b == -1) return kind == remainder ? 0 : int64_t(-std::uint64_t(a));
  const bool rounds_up = kind != div && a % b != 0 && (a < 0) != (b < 0);
  return kind == remainder ? a % b + rounds_up * b : a / b - rounds_up;
}

// The result replaces `a`.
template <class T>
void apply(Kind kind, T* __restrict a, const T* __restrict b, const T* __restrict c, int64_t count) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  const auto each = [&](auto function) {
    for (int64_t i = 0; i < count; ++i) a[i] = T(function(a[i], b[i]));
  };
  switch (kind) {
    case add: return each([](Wrapping x, Wrapping y) { return x + y; });
    case sub: return each([](Wrapping x, Wrapping y) { return x - y; });
    case mul: return each([](Wrapping x, Wrapping y) { return x * y; });
    case minimum: return each([](T x, T y) { return x < y || x != x ? x : y; });
    case maximum: return each([](T x, T y) { return x > y || x != x ? x : y; });
    case eq: return each([](T x, T y) { return x == y; });
    case ne: return each([](T x, T y) { return x != y; });
    case lt: return each([](T x, T y) { return x < y; });
    case le: return each([](T x, T y) { return x <= y; });
    case where:
      for (int64_t i = 0; i < count; ++i) a[i] = a[i] != 0 ? b[i] : c[i];
      return;
    default: break;
  }
  if constexpr (!std::is_integral_v<T>) each([](T x, T y) { return x / y; });
  else if (kind == bit_and) each([](T x, T y) { return x & y; });
  else if (kind == bit_or) each([](T x, T y) { return x | y; });
  else if (kind == bit_xor) each([](T x, T y) { return x ^ y; });
  else each([&](T x, T y) { return divided(kind, x, y); });
}

class Elementwise : public Call {
 public:
  Elementwise(const Fields& fields, Scope& scope)
      : result_(fields, scope),
        kind_(Kind(fields["function"].choice({"copy", "add", "sub", "mul", "div", "floor_div", "remainder", "minimum",
                                              "maximum", "eq", "ne", "lt", "le", "and", "or", "xor", "where"}))),
        in_floats_(kind_ != copy && fields["in"].choice({"int64", "float32"})) {
    for (const Fields& each : fields["operands"].list()) operands_.emplace_back(each, scope, result_.rank());
    fields.require(operands_.size() == (kind_ == copy ? 1 : kind_ == where ? 3 : 2), "has a wrong number of operands");
    const bool needs_integers = kind_ == floor_div || kind_ == remainder || (kind_ >= bit_and && kind_ <= bit_xor);
    fields.require(!(in_floats_ && needs_integers), "is a function of integers");
  }

  void run(Frame& frame) const override {
    const Tensor like = result_.like(frame);
    if (!elements(like)) return void(frame.define(result_.value, like));
    Strided views[3];
    const int count = int(operands_.size());
    for (int at = 0; at < count; ++at) views[at] = operands_[at].over(like, frame);
    const Tensor loops = merged(like, views, count);
    const int inner = loops.rank - 1;
    const int64_t size = element_size(like.dtype), length = loops.shape[inner];
    if (kind_ == copy && views[0].dtype == like.dtype && !inner && (length == 1 || views[0].strides[0] == size)) {
      return frame.alias(result_.value, like, views[0].data);
    }
    char* const out = static_cast<char*>(frame.define(result_.value, like).data);
    for_each_run(loops, views, count, [&](int64_t first) {
      for (int64_t at = 0; at < length; at += kChunk) {
        char* const to = out + (first + at) * size;
        const int64_t some = std::min(kChunk, length - at), stride = views[0].strides[inner];
        if (kind_ == copy) load(views[0].data + at * stride, stride, views[0].dtype, to, like.dtype, some);
        else if (in_floats_) compute<float>(RECEXPORT_FLOAT32, views, inner, at, some, to);
        else compute<int64_t>(RECEXPORT_INT64, views, inner, at, some, to);
      }
    });
  }

 private:
  template <class T>
  void compute(int dtype, const Strided* views, int inner, int64_t first, int64_t count, char* to) const {
    T chunks[3][kChunk];
    for (std::size_t at = 0; at < operands_.size(); ++at) {
      const int64_t stride = views[at].strides[inner];
      load(views[at].data + first * stride, stride, views[at].dtype, chunks[at], dtype, stride ? count : 1);
      if (!stride) std::fill_n(chunks[at], count, T(chunks[at][0]));
    }
    apply(kind_, chunks[0], chunks[1], chunks[2], count);
    convert(chunks[0], dtype, to, result_.dtype, count);
  }

  Result result_;
  Kind kind_;
  bool in_floats_;
  std::vector<Operand> operands_;
};

}  // namespace

std::unique_ptr<Call> elementwise_call(const Fields& fields, Scope& scope) {
  return std::make_unique<Elementwise>(fields, scope);
}

}  // namespace recexport
