// A file as a private mapping, which notices when somebody writes into the file.
//
//   The writer                    Shows in                                      When
//   truncates first, as cp does   the canary, a page of our own that the        before any new byte can be read
//                                 kernel drops with the file's
//   overwrites from the start     the file's first bytes, where `save` puts     before any new weight can be read
//                                 a digest of the rest
//   writes anywhere else          its size or its modification time             within kPollInterval
//
// The first two take no system call, which would cost a small batch several percent.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

namespace recexport {

// A range of a file, and the CRC-32 that it should have.
struct FileRange {
  std::uint64_t offset, size, checksum;
};

struct Descriptor {
  const int number;
  // Throws what errno says if `number` is negative.
  explicit Descriptor(int number);
  Descriptor(const Descriptor&) = delete;
  ~Descriptor();
};

class Mapping {
 public:
  // Takes over the descriptor.
  explicit Mapping(int descriptor);
  ~Mapping();

  char* data() const { return data_; }
  std::uint64_t size() const { return stamp_at_open_[0]; }

  // The first of these whose checksum differs. It reads the file, on several threads, and not the mapping, whose rows
  // an update may have replaced.
  std::optional<std::size_t> first_damaged(const std::vector<FileRange>& ranges) const;
  // Whether all that has been read from the mapping so far is from the file as it was opened. If only the file's time
  // has changed, as by touch, the checksums of its `contents` decide.
  bool is_unchanged(const std::vector<FileRange>& contents) const;

 private:
  using Clock = std::chrono::steady_clock;
  using Stamp = std::array<std::uint64_t, 3>;  // the size, and the seconds and nanoseconds of the modification time
  static constexpr std::chrono::microseconds kPollInterval{100};

  Stamp stamp() const;
  bool poll(const std::vector<FileRange>& contents) const;

  const Descriptor file_;
  const Stamp stamp_at_open_;
  char* data_;  // the file, then its first page again, then the canary's
  std::size_t length_;
  const char* head_;
  std::array<char, 128> head_at_open_;
  std::atomic<std::uint64_t>* canary_;
  mutable std::atomic<Clock::time_point> next_poll_{};
  mutable Stamp stamp_verified_;
  mutable std::mutex verifying_;
};

}  // namespace recexport
