// Where each call that draws random numbers starts.
#pragma once

#include <cstdint>

namespace recexport {

// A generator's key, and the high half of its counter.
struct Draw {
  std::uint64_t key, call;
};

// One that this thread has not had since it was seeded.
Draw next_draw();

}  // namespace recexport
