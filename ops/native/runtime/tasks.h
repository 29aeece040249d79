// Sharing numbered tasks among a team, where a task may throw.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>

#include "tensor.h"
#include "threads.h"

namespace recexport {

// Work is counted in multiply-adds, of which a core does some tens in a nanosecond.
inline int threads_for(const Team& team, double work) {
  return int(std::clamp<double>(work / (400'000 * team.min_work_factor), 1, team.size));
}

// Each thread calls `start()` once, and what that returns for each task that it takes. The error of the earliest task
// is the one that is thrown, whichever thread meets it.
template <class Start>
void run_tasks(const Team& team, int threads, int64_t count, const Start& start) {
  if (threads <= 1 || count <= 1) {
    const auto run = start();
    for (int64_t task = 0; task < count; ++task) run(task);
    return;
  }
  const int64_t together = std::max<int64_t>(count / (32 * threads), 1);
  std::atomic<int64_t> next{0};
  std::mutex failing;
  std::exception_ptr failure;
  int64_t failed_at = count;
  team.run(int(std::min<int64_t>(threads, count)), [&](int) {
    int64_t task = 0;
    try {
      const auto run = start();
      while ((task = next.fetch_add(together)) < count) {
        for (const int64_t end = std::min(task + together, count); task < end; ++task) run(task);
      }
    } catch (...) {
      const std::lock_guard guard(failing);
      next = count;
      if (task < failed_at) failed_at = task, failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace recexport
