#include "threads.h"

#include <signal.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "cpus.h"

namespace recexport {
namespace {

struct Job {
  void (*work)(const void*, int);
  const void* context;
  int shares;
  std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> taken[kMostThreads] = {};

  // Takes shares until none is left. A thread that comes late finds none, so nobody waits for it.
  void join() {
    static thread_local int last_share = 1;
    const bool is_caller = std::this_thread::get_id() == caller;
    bool is_first = true;
    for (int turn = 0, start = is_caller ? 0 : last_share; turn < shares; ++turn) {
      const int share = (start + turn) % shares;
      if (taken[share].load(std::memory_order_relaxed) || taken[share].exchange(true)) continue;
      if (is_first && !is_caller && share) last_share = share;
      is_first = false;
      work(context, share);
    }
  }
};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Waking a thread takes longer than a small batch, so one that has just worked stays awake for a while.
template <class Holds>
bool spin_until(Holds holds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
  do {
    for (int turn = 0; turn < 32; ++turn, relax()) {
      if (holds()) return true;
    }
  } while (std::chrono::steady_clock::now() < end);
  return false;
}

// The process's workers, which start when a call first wants them and help one call at a time.
class Pool {
 public:
  void run(Job& job) {
    // Other callers are using the CPUs, so workers would not speed this call up.
    if (is_busy_.exchange(true)) return job.join();
    grow(job.shares - 1);
    job_ = &job, wanted_ = job.shares - 1, ++round_;
    if (asleep_) {
      const std::lock_guard guard(mutex_);
      wake_.notify_all();
    }
    job.join();
    job_ = nullptr;
    while (!spin_until([&] { return inside_ == 0; })) std::this_thread::yield();
    is_busy_ = false;
  }

 private:
  void grow(int count) {
    if (workers_ >= count) return;
    quota_ = cpu_quota();
    // Signals are for the program's own threads. A SIGBUS that is blocked would end the process.
    sigset_t all, before;
    sigfillset(&all), sigdelset(&all, SIGBUS), pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; workers_ < count; ++workers_) std::thread(&Pool::serve, this, workers_, round_.load()).detach();
    } catch (const std::exception&) {  // the call then has fewer threads
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void serve(int number, unsigned seen) {
    const auto is_wanted = [&] { return round_ != seen && number < wanted_; };
    for (;;) {
      // Spinning counts against a quota, and once that is spent the kernel stops the caller too.
      if (wanted_ + 1 > quota_ || !spin_until(is_wanted)) {
        std::unique_lock guard(mutex_);
        ++asleep_, wake_.wait(guard, is_wanted), --asleep_;
      }
      seen = round_, ++inside_;
      if (Job* job = job_) job->join();
      --inside_;
    }
  }

  std::atomic<bool> is_busy_{false};
  std::atomic<Job*> job_{nullptr};
  std::atomic<unsigned> round_{0};
  std::atomic<int> wanted_{0}, inside_{0}, asleep_{0};
  std::atomic<double> quota_{0};
  int workers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Never destroyed, since its workers outlive main(). A child has none of them, and starts afresh.
Pool* const pool = new Pool;
ReadWriteLock forking;
[[maybe_unused]] const int registered =
    pthread_atfork([] { forking.lock(); }, [] { forking.unlock(); }, [] { forking.reset(), new (pool) Pool; });

}  // namespace

void Team::run(int shares, void (*work)(const void*, int), const void* context) const {
  Job job{work, context, shares};
  // All of the host's threads start, since libgomp ends those that a smaller team leaves out.
  if (parallel) parallel([](void* shared) { static_cast<Job*>(shared)->join(); }, &job, size, 0);
  else pool->run(job);
}

void ReadWriteLock::reset() {
  pthread_rwlockattr_t attributes;
  pthread_rwlockattr_init(&attributes);
#ifdef __GLIBC__
  pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
#endif
  pthread_rwlock_init(&lock_, &attributes);
  pthread_rwlockattr_destroy(&attributes);
}

ReadWriteLock& fork_lock() { return forking; }

}  // namespace recexport
