// Sharing a call's work among threads, and staying safe across fork().
#pragma once

#include <pthread.h>

namespace recexport {

// The threads that one call may use.
struct Team {
  int size = 1;
  // The host's GOMP_parallel, so that its threads and ours do not spin against each other, or null for our own.
  void (*parallel)(void (*work)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
  // How many times the usual work it takes to be worth another thread.
  int min_work_factor = 1;

  // Calls `work(share)` once for each share below `shares`, and returns when all have. It must not throw. A thread
  // takes the same share each time if it can, so what that share reads stays in the thread's cache.
  template <class Work>
  void run(int shares, const Work& work) const {
    run(shares, [](const void* context, int share) { (*static_cast<const Work*>(context))(share); }, &work);
  }

 private:
  void run(int shares, void (*work)(const void*, int), const void* context) const;
};

constexpr int kMostThreads = 256;

// A std::shared_mutex whose writer does not wait for ever behind a stream of readers.
class ReadWriteLock {
 public:
  ReadWriteLock() { reset(); }
  ReadWriteLock(const ReadWriteLock&) = delete;
  void reset();

  void lock() { pthread_rwlock_wrlock(&lock_); }
  void unlock() { pthread_rwlock_unlock(&lock_); }
  void lock_shared() { pthread_rwlock_rdlock(&lock_); }
  void unlock_shared() { pthread_rwlock_unlock(&lock_); }

 private:
  pthread_rwlock_t lock_;
};

// Each entry point holds this as a reader, and fork() as the writer. So a child inherits no lock that is taken.
ReadWriteLock& fork_lock();

}  // namespace recexport
