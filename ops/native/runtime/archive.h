// A .pt2 as a private mapping, and where its records lie in it. Zip libraries copy a record out, and we must not.
#pragma once

#include <unordered_map>

#include "mapping.h"
#include "tensor.h"

namespace recexport {

struct Record {
  std::string name;
  char* data;
  int64_t size;
  std::uint32_t checksum;

  // Reads all of it, and refuses a record whose checksum differs.
  std::string_view verified() const;
};

class Archive {
 public:
  // Takes over the descriptor.
  explicit Archive(int descriptor);

  // Names leave out the zip's one folder.
  bool has(const std::string& name) const { return entries_.count(name); }
  Record record(const std::string& name) const;
  const Mapping& mapping() const { return mapping_; }

  // As `Record::verified` for each, and faster for large ones.
  void verify(const std::vector<Record>& records) const;
  // Refuses a file that has been written into. Call it after reading, and before using what was read.
  void require_unchanged() const;

 private:
  struct Entry {
    std::uint64_t header, size;
    std::uint32_t checksum;
    bool is_stored;
  };

  char* bytes(std::uint64_t offset, std::uint64_t count) const;
  template <class T>
  T field(std::uint64_t offset) const {
    return read<T>(bytes(offset, sizeof(T)));
  }
  std::uint64_t start_of(const std::string& name, const Entry& entry) const;
  std::uint64_t end_of_directory() const;
  std::uint64_t read_entry(std::uint64_t at);

  const Mapping mapping_;
  const std::uint64_t size_ = mapping_.size();
  std::unordered_map<std::string, Entry> entries_;
  std::vector<FileRange> contents_;  // of the records that are not compressed
};

[[noreturn]] inline void foreign() { throw Error(RECEXPORT_BAD_FILE, "is not a recexport file"); }

}  // namespace recexport
