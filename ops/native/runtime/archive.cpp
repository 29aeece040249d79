// The offsets below are those of the zip format's headers, with their 64-bit extensions.
#include "archive.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <system_error>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read as they lie");

namespace recexport {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;

constexpr U32 kLocalHeader = 0x04034b50, kEntry = 0x02014b50, kEnd = 0x06054b50, kLocator64 = 0x07064b50;
constexpr U64 kEndSize = 22, kLocatorSize = 20, kInZip64 = 0xffffffff;

[[noreturn]] void unreadable(int error) {
  throw Error(RECEXPORT_IO_ERROR, "cannot be read: " + std::generic_category().message(error), error);
}

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

}  // namespace

std::string_view Record::verified() const {
#ifndef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION  // where no mutation would get past it
  if (crc32_z(0, reinterpret_cast<const Bytef*>(data), size) != checksum) damaged("the checksum of ", name, " differs");
#endif
  return {data, std::size_t(size)};
}

Archive::Archive(const char* path) {
  const Descriptor file{open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status;
  if (file.number < 0 || fstat(file.number, &status)) unreadable(errno);
  if (!S_ISREG(status.st_mode)) unreadable(S_ISDIR(status.st_mode) ? EISDIR : ESPIPE);
  if ((size_ = status.st_size) == 0) damaged("it is empty");
  // Writable, so that a new row costs a copy of its page alone.
  void* memory = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.number, 0);
  if (memory == MAP_FAILED) unreadable(errno);
  mapping_.reset(memory, [size = size_](void* mapped) { munmap(mapped, size); });
  if (std::memcmp(memory, "PK", std::min<U64>(size_, 2))) foreign();

  const U64 end = end_of_directory();
  U64 count = field<U16>(end + 10), at = field<U32>(end + 16);
  if (end >= kLocatorSize && field<U32>(end - kLocatorSize) == kLocator64) {
    const char* end64 = bytes(field<U64>(end - kLocatorSize + 8), 56);
    count = read<U64>(end64 + 32), at = read<U64>(end64 + 48);
  }
  for (; count > 0; --count) at = read_entry(at);
}

char* Archive::bytes(U64 offset, U64 count) const {
  if (offset > size_ || count > size_ - offset) damaged("its directory points past its end");
  return static_cast<char*>(mapping_.get()) + offset;
}

U64 Archive::end_of_directory() const {
  for (U64 comment = 0; comment <= 0xffff && comment + kEndSize <= size_; ++comment) {
    if (field<U32>(size_ - kEndSize - comment) == kEnd) return size_ - kEndSize - comment;
  }
  damaged("it has no directory");
}

// Returns where the next one starts.
U64 Archive::read_entry(U64 at) {
  if (field<U32>(at) != kEntry) damaged("its directory is not where it says");
  const U64 name_size = field<U16>(at + 28), extra = at + 46 + name_size, end = extra + field<U16>(at + 30);
  U64 size = field<U32>(at + 24), stored_size = field<U32>(at + 20), header = field<U32>(at + 42);
  for (U64 block = extra; block + 4 <= end; block += 4 + field<U16>(block + 2)) {
    if (field<U16>(block) != 1) continue;
    U64 next = block + 4;
    for (U64* value : {&size, &stored_size, &header}) {
      if (*value == kInZip64) *value = field<U64>(next), next += 8;
    }
  }
  const std::string_view name(bytes(at + 46, name_size), name_size);
  entries_[std::string(name.substr(name.find('/') + 1))] = {header, size, field<U32>(at + 16), !field<U16>(at + 10)};
  return end + field<U16>(at + 32);
}

Record Archive::record(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) damaged("it lacks ", name);
  const Entry& entry = found->second;
  if (!entry.is_stored) damaged(name, " is compressed");
  if (field<U32>(entry.header) != kLocalHeader) damaged(name, " is not where the directory says");
  const U64 start = entry.header + 30 + field<U16>(entry.header + 26) + field<U16>(entry.header + 28);
  return {name, bytes(start, entry.size), int64_t(entry.size), entry.checksum};
}

}  // namespace recexport
