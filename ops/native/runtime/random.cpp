// Uniform random numbers, from which a plan computes every other distribution.
#include <pthread.h>

#include <array>
#include <atomic>
#include <random>

#include "calls.h"
#include "strided.h"

namespace recexport {
namespace {

using std::uint32_t, std::uint64_t;

// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"): 128 bits for each key and counter.
std::array<uint64_t, 2> philox(uint64_t key, uint64_t low, uint64_t high) {
  uint32_t a = uint32_t(low), b = uint32_t(low >> 32), c = uint32_t(high), d = uint32_t(high >> 32);
  uint32_t first_key = uint32_t(key), second_key = uint32_t(key >> 32);
  for (int round = 0; round < 10; ++round, first_key += 0x9E3779B9, second_key += 0xBB67AE85) {
    const uint64_t first = uint64_t(0xD2511F53) * a, second = uint64_t(0xCD9E8D57) * c;
    a = uint32_t(second >> 32) ^ b ^ first_key, b = uint32_t(second);
    c = uint32_t(first >> 32) ^ d ^ second_key, d = uint32_t(first);
  }
  return {a | uint64_t(b) << 32, c | uint64_t(d) << 32};
}

uint64_t entropy() {
  std::random_device device;
  return uint64_t(device()) << 32 | device();
}

// Each thread has its own key, and each call that draws takes the next high half of the counter.
struct Stream {
  uint64_t key = entropy(), calls = 0;
};
thread_local Stream stream;

// A child of fork() inherits the stream of the thread that forked, and the seeds that its host will give. This sets
// its numbers apart. It is 0 in a process that is no such child.
std::atomic<uint64_t> fork_salt{0};
[[maybe_unused]] const int watches_forks = pthread_atfork(nullptr, nullptr, [] { fork_salt = entropy(); });

// Floats in [0, 1), or int64s in [0, below).
struct Random : Call {
  Result result;
  std::optional<Expression> below;

  Random(const Fields& fields, Scope& scope) : result(fields, scope) {
    if (result.dtype == RECEXPORT_INT64) below.emplace(fields["below"], scope);
    else fields.require(result.dtype == RECEXPORT_FLOAT32 || result.dtype == RECEXPORT_FLOAT64, "draws another type");
  }

  void run(Frame& frame) const override {
    const int64_t limit = below ? (*below)(frame) : 1;
    if (limit <= 0) bad_shapes("it draws an integer from an empty range");
    const Tensor& out = frame.define(result.value, result.like(frame));
    if (below) fill<int64_t>(out, [&](uint64_t bits) { return int64_t(__uint128_t(bits) * uint64_t(limit) >> 64); });
    else if (out.dtype == RECEXPORT_FLOAT32) fill<float>(out, [](uint64_t bits) { return (bits >> 40) * 0x1p-24f; });
    else fill<double>(out, [](uint64_t bits) { return (bits >> 11) * 0x1p-53; });
  }

  template <class T, class FromBits>
  static void fill(const Tensor& out, FromBits from_bits) {
    const uint64_t key = stream.key ^ fork_salt, call = stream.calls++;
    T* const to = static_cast<T*>(out.data);
    for (int64_t at = 0, count = elements(out); at < count; at += 2) {
      const auto bits = philox(key, at / 2, call);
      to[at] = from_bits(bits[0]);
      if (at + 1 < count) to[at + 1] = from_bits(bits[1]);
    }
  }
};

}  // namespace

DEFINE_CALL(random, Random)

}  // namespace recexport

// For ops/native/seeds.py: seeds the numbers that the next runs in this thread draw.
extern "C" RECEXPORT_API void recexport_hosted_seed(uint64_t seed) { recexport::stream = {seed, 0}; }
