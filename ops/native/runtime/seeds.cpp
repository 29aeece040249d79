#include "seeds.h"

#include <pthread.h>

#include <atomic>
#include <random>

#include "recexport.h"

namespace recexport {
namespace {

using std::uint64_t;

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

}  // namespace

Draw next_draw() { return {stream.key ^ fork_salt, stream.calls++}; }

}  // namespace recexport

// For ops/native/seeds.py: seeds the numbers that the next runs in this thread draw.
extern "C" RECEXPORT_API void recexport_hosted_seed(uint64_t seed) { recexport::stream = {seed, 0}; }
