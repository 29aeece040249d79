#include "sigbus.h"

#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <mutex>

namespace recexport {
namespace {

// The handler may take no lock, so these are reused and never freed.
struct Range {
  std::atomic<char*> start;  // null while it is free
  std::atomic<std::size_t> length;
  Range* next;
};

std::atomic<Range*> ranges{nullptr};
std::mutex adding;
struct sigaction previous;

bool zeroed(const char* address) {
  for (const Range* range = ranges; range; range = range->next) {
    char* const start = range->start;
    const std::size_t length = range->length;
    if (!start || address < start || address >= start + length || start != range->start) continue;
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    return mmap(start, length, PROT_READ | PROT_WRITE, kFlags, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_sigbus(int number, siginfo_t* info, void* context) {
  if (info->si_code > 0 && zeroed(static_cast<const char*>(info->si_addr))) return;
  if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) {
    sigaction(number, &previous, nullptr), raise(number);
  } else if (previous.sa_flags & SA_SIGINFO) {
    previous.sa_sigaction(number, info, context);
  } else {
    previous.sa_handler(number);
  }
}

// A handler that came after ours may pass signals on to it, so ours goes in again only where none is left.
void install_handler() {
  struct sigaction found, ours = {};
  sigaction(SIGBUS, nullptr, &found);
  if (ranges && found.sa_handler != SIG_DFL) return;
  ours.sa_sigaction = on_sigbus, ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  previous = found, sigaction(SIGBUS, &ours, nullptr);
}

}  // namespace

void zero_on_sigbus(char* start, std::size_t length) {
  const std::lock_guard guard(adding);
  Range* range = ranges;
  while (range && range->start) range = range->next;
  const bool is_new = !range;
  if (is_new) range = new Range{nullptr, 0, ranges};
  install_handler();
  range->length = length, range->start = start;
  if (is_new) ranges = range;
}

void forget_for_sigbus(char* start) {
  for (Range* range = ranges; range; range = range->next) {
    if (range->start == start) range->start = nullptr;
  }
}

}  // namespace recexport
