#include "mapping.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <thread>

#include "cpus.h"
#include "errors.h"
#include "sigbus.h"

namespace recexport {
namespace {

constexpr std::uint64_t kCanary = 0x9e3779b97f4a7c15;
constexpr std::uint64_t kChunk = 8 << 20;  // what a thread takes at a time
constexpr std::size_t kBlock = 64 << 10;   // what it reads at a time, which stays in cache
constexpr std::size_t kMostReaders = 16;

[[noreturn]] void unreadable(int error) {
  throw Error(RECEXPORT_IO_ERROR, "cannot be read: " + std::generic_category().message(error), error);
}

// Sets the chunk's checksum to that of as much of it as the file has. Returns an errno, or 0.
int read_checksum(int file, FileRange& chunk, Bytef* block) {
  for (std::uint64_t done = 0; done < chunk.size;) {
    const ssize_t count = pread(file, block, std::min<std::uint64_t>(kBlock, chunk.size - done), chunk.offset + done);
    if (count > 0) chunk.checksum = crc32(chunk.checksum, block, count), done += count;
    else if (count == 0) break;
    else if (errno != EINTR) return errno;
  }
  return 0;
}

void read_checksums(int file, std::vector<FileRange>& chunks, std::size_t readers) {
  std::vector<Bytef> blocks(readers * kBlock);
  std::atomic<std::size_t> next{0};
  std::atomic<int> failure{0};
  const auto read = [&](std::size_t reader) {
    for (std::size_t at; !failure && (at = next++) < chunks.size();) {
      if (const int error = read_checksum(file, chunks[at], &blocks[reader * kBlock])) failure = error;
    }
  };
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < readers) helpers.emplace_back(read, helpers.size() + 1);
  } catch (const std::exception&) {  // there are then fewer
  }
  read(0);
  for (std::thread& helper : helpers) helper.join();
  if (failure) unreadable(failure);
}

}  // namespace

Descriptor::Descriptor(int number) : number(number) {
  if (number < 0) unreadable(errno);
}

Descriptor::~Descriptor() { close(number); }

Mapping::Mapping(int descriptor) : file_(descriptor), stamp_at_open_(stamp()), stamp_verified_(stamp_at_open_) {
  if (size() == 0) damaged("it is empty");
  const std::size_t page = sysconf(_SC_PAGESIZE), last_page = (size() - 1) / page * page, end = last_page + page;
  // Writable, so that a new row costs a copy of its page alone.
  const auto map = [&](char* at, std::size_t length, std::size_t offset) {
    const int flags = MAP_PRIVATE | MAP_NORESERVE | (at ? MAP_FIXED : 0);
    void* const memory = mmap(at, length, PROT_READ | PROT_WRITE, flags, file_.number, offset);
    if (memory == MAP_FAILED) unreadable(errno);
    return static_cast<char*>(memory);
  };
  data_ = map(nullptr, length_ = end + 2 * page, 0);
  try {
    head_ = map(data_ + end, page, 0);
    char* const own_page = map(data_ + end + page, page, last_page);
    zero_on_sigbus(data_, length_);
    canary_ = new (own_page) std::atomic<std::uint64_t>(kCanary);
  } catch (...) {
    munmap(data_, length_);
    throw;
  }
  std::memcpy(head_at_open_.data(), head_, head_at_open_.size());
}

Mapping::~Mapping() { forget_for_sigbus(data_), munmap(data_, length_); }

Mapping::Stamp Mapping::stamp() const {
  struct stat status;
  if (fstat(file_.number, &status)) unreadable(errno);
  if (!S_ISREG(status.st_mode)) unreadable(S_ISDIR(status.st_mode) ? EISDIR : ESPIPE);
#ifdef __APPLE__
  const timespec time = status.st_mtimespec;
#else
  const timespec time = status.st_mtim;
#endif
  return {std::uint64_t(status.st_size), std::uint64_t(time.tv_sec), std::uint64_t(time.tv_nsec)};
}

std::optional<std::size_t> Mapping::first_damaged(const std::vector<FileRange>& ranges) const {
  std::vector<FileRange> chunks;
  std::uint64_t bytes = 0;
  for (const FileRange& range : ranges) {
    for (std::uint64_t at = 0; at < range.size; at += kChunk) {
      chunks.push_back({range.offset + at, std::min(kChunk, range.size - at), 0});
    }
    bytes += range.size;
  }
  const std::size_t most = std::min<std::size_t>(usable_cpus(), kMostReaders);
  read_checksums(file_.number, chunks, std::clamp<std::size_t>(bytes / kChunk, 1, most));

  auto chunk = chunks.begin();
  for (std::size_t number = 0; number < ranges.size(); ++number) {
    uLong checksum = 0;
    for (std::uint64_t at = 0; at < ranges[number].size; at += kChunk, ++chunk) {
      checksum = crc32_combine(checksum, chunk->checksum, chunk->size);
    }
    if (checksum != ranges[number].checksum) return number;
  }
  return std::nullopt;
}

bool Mapping::is_unchanged(const std::vector<FileRange>& contents) const {
  std::atomic_thread_fence(std::memory_order_acquire);  // the caller's reads come first
  if (*canary_ == kCanary && !std::memcmp(head_, head_at_open_.data(), head_at_open_.size()) &&
      (Clock::now() < next_poll_.load() || poll(contents))) {
    return true;
  }
  *canary_ = 0;  // for good, even if the old bytes come back
  return false;
}

bool Mapping::poll(const std::vector<FileRange>& contents) const {
  const Clock::time_point start = Clock::now();
  if (const Stamp now = stamp(); now != stamp_at_open_) {
    const std::lock_guard one_at_a_time(verifying_);
    if (now != stamp_verified_ && (*canary_ != kCanary || now[0] != size() || first_damaged(contents))) return false;
    stamp_verified_ = now;
  }
  next_poll_ = start + kPollInterval;
  return true;
}

}  // namespace recexport
