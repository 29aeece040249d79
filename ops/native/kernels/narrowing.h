// Writing a layer's input rows in bf16, int16 or int8. Each row has a scale of its own, so no input is ever clipped.
#pragma once

#include "elementary.h"

namespace recexport {
namespace {

// x86 packs within each 16 bytes. This puts runs of `Run` lanes from `Count` vectors back in order.
template <int Count, int Run = 4 / Count>
struct Unmix {
  static constexpr int from(int lane) {
    return lane % (kLanes / Count) / Run * 4 + lane / (kLanes / Count) * Run + lane % Run;
  }
};

// The lanes of two vectors as signed halves, or of four as signed bytes. Each must fit.
template <int Count>
ALWAYS_INLINE Ints packed(const Ints* wide) {
#if RECEXPORT_AVX512
  __m512i found = _mm512_packs_epi32(__m512i(wide[0]), __m512i(wide[1]));
  if constexpr (Count == 4) found = _mm512_packs_epi16(found, _mm512_packs_epi32(__m512i(wide[2]), __m512i(wide[3])));
  return shuffle<Unmix<Count>>(Ints(found), Ints(found));
#elif defined(__AVX2__)
  __m256i found = _mm256_packs_epi32(__m256i(wide[0]), __m256i(wide[1]));
  if constexpr (Count == 4) found = _mm256_packs_epi16(found, _mm256_packs_epi32(__m256i(wide[2]), __m256i(wide[3])));
  return shuffle<Unmix<Count>>(Ints(found), Ints(found));
#else
  std::conditional_t<Count == 2, std::int16_t, std::int8_t> narrow[Count * kLanes];
  for (int at = 0; at < Count * kLanes; ++at) narrow[at] = wide[at / kLanes][at % kLanes];
  return read<Ints>(narrow);
#endif
}

struct Narrowing {
  int64_t inputs;
  const float* factors;  // even out the inputs before they become integers
  const float* const* rows;
  int64_t count;
  float* words;  // the result, whose rows are `pitch` apart
  int64_t pitch;
  float* scales;  // with room for three more

  void to_bf16() const {
    for (int64_t row = 0; row < count; ++row) {
      write<2>(row, 0, [from = rows[row]](int64_t at, int lanes) {
        const Floats values = load(from + at, lanes);
        const Words bits = Words(values), rounded = bits + 0x7fff + (bits >> 16 & 1);
        return Ints(select(values != values, splat(NAN), Floats(rounded))) >> 16;
      });
    }
  }

  // Each row gets this norm.
  void to_int16(float norm) const {
    quantize<2>(0, [&](const float* const* from) {
      Floats squares[4] = {};
      for_each_of_four(from, [&](int r, Floats values) { squares[r] = multiply_add(values, values, squares[r]); });
      const Floats norms = square_root(four_sums(squares));
      const Ints is_in_range = (norms > 1e-15f) & (norms < INFINITY);  // as its squares are
      if ((bits_of(is_in_range) & 15) == 15) return norms / norm;
      Ints ignored{};
      return select(is_in_range, norms, largest_magnitudes(from, ignored) * std::sqrt(float(inputs))) / norm;
    });
  }

  // A value is at most `steps` steps from `offset`. Returns whether any may be negative.
  bool to_int8(int steps, int offset) const {
    Ints signs{};
    quantize<4>(offset, [&](const float* const* from) { return largest_magnitudes(from, signs) / float(steps); });
    return any_of(signs < 0);
  }

 private:
  ALWAYS_INLINE Floats evened(const float* row, int64_t at, int lanes) const {
    return load(row + at, lanes) * load(factors + at);
  }

  template <class Visit>
  ALWAYS_INLINE void for_each_of_four(const float* const* from, Visit visit) const {
    for_each_vector(inputs, [&](int64_t at, int lanes) {
      UNROLL
      for (int r = 0; r < 4; ++r) visit(r, evened(from[r], at, lanes));
    });
  }

  // Of four rows, and NaN for one that holds one. As integers, NaN is the largest magnitude.
  ALWAYS_INLINE Floats largest_magnitudes(const float* const* from, Ints& signs) const {
    const auto larger_bits = [](Floats a, Floats b) { return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); };
    Floats most[4] = {};
    for_each_of_four(from, [&](int r, Floats values) {
      most[r] = larger_bits(most[r], magnitude(values)), signs |= Ints(values + 0.f);
    });
    return fold_four(most, larger_bits);
  }

  // `scales_of(rows)` gives the scales of four rows. Some fours go together, so that their divisions overlap.
  template <int Count, class Scales>
  ALWAYS_INLINE void quantize(int offset, Scales scales_of) const {
    constexpr int64_t kTogether = 16;
    for (int64_t first = 0; first < count; first += kTogether) {
      const int64_t end = std::min(count, first + kTogether);
      float inverses[kTogether];
      for (int64_t row = first; row < end; row += 4) {
        const float* from[4];
        for (int r = 0; r < 4; ++r) from[r] = rows[std::min(row + r, end - 1)];
        const Floats own = scales_of(from), inverse = select(own > 1e-30f, 1.f / own, Floats{});
        std::memcpy(scales + row, &own, 16), std::memcpy(inverses + row - first, &inverse, 16);
      }
      for (int64_t row = first; row < end; ++row) {
        // The sum's lowest bits are the nearest integer.
        const Floats inverse = splat(inverses[row - first]), shift = splat(12582912.f);
        write<Count>(row, offset, [&, from = rows[row]](int64_t at, int lanes) {
          return Ints(Words(multiply_add(evened(from, at, lanes), inverse, shift)) - Words(shift));
        });
      }
    }
  }

  // Writes a row from `integers(at, lanes)`, with `offset` added to each byte.
  template <int Count, class Integers>
  ALWAYS_INLINE void write(int64_t row, int offset, Integers integers) const {
    typedef std::uint8_t Bytes __attribute__((vector_size(kLanes * 4)));
    float* to = words + row * pitch;
    const int64_t size = inputs;
    const auto block = [&](int64_t first, auto is_whole) __attribute__((always_inline)) {
      Ints wide[Count] = {};
      UNROLL
      for (int part = 0; part < Count; ++part) {
        const int64_t at = first + part * kLanes;
        if (is_whole || at < size) wide[part] = integers(at, is_whole ? kLanes : lanes_at(at, size));
      }
      store(to, Floats(Bytes(packed<Count>(wide)) + std::uint8_t(offset))), to += kLanes;
    };
    int64_t at = 0;
    for (; at + Count * kLanes <= size; at += Count * kLanes) block(at, std::true_type());
    if (at < size) block(at, std::false_type());
  }
};

}  // namespace
}  // namespace recexport
