// The offsets below are those of the zip format's headers, with their 64-bit extensions.
#include "archive.h"

#include <zlib.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read as they lie");

namespace recexport {
namespace {

using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;

constexpr U32 kLocalHeader = 0x04034b50, kEntry = 0x02014b50, kEnd = 0x06054b50, kLocator64 = 0x07064b50;
constexpr U64 kEndSize = 22, kLocatorSize = 20, kInZip64 = 0xffffffff;

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr bool kVerifies = false;  // no mutation would get past a checksum
#else
constexpr bool kVerifies = true;
#endif

[[noreturn]] void refuse_checksum(const Record& record) { damaged("the checksum of ", record.name, " differs"); }

}  // namespace

std::string_view Record::verified() const {
  if (kVerifies && crc32_z(0, reinterpret_cast<const Bytef*>(data), size) != checksum) refuse_checksum(*this);
  return {data, std::size_t(size)};
}

Archive::Archive(int descriptor) : mapping_(descriptor) {
  if (std::memcmp(mapping_.data(), "PK", std::min<U64>(size_, 2))) foreign();

  const U64 end = end_of_directory();
  U64 count = field<U16>(end + 10), at = field<U32>(end + 16);
  if (end >= kLocatorSize && field<U32>(end - kLocatorSize) == kLocator64) {
    const char* end64 = bytes(field<U64>(end - kLocatorSize + 8), 56);
    count = read<U64>(end64 + 32), at = read<U64>(end64 + 48);
  }
  for (; count > 0; --count) at = read_entry(at);
  for (const auto& [name, entry] : entries_) {
    if (entry.is_stored) contents_.push_back({start_of(name, entry), entry.size, entry.checksum});
  }
}

char* Archive::bytes(U64 offset, U64 count) const {
  if (offset > size_ || count > size_ - offset) damaged("its directory points past its end");
  return mapping_.data() + offset;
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

U64 Archive::start_of(const std::string& name, const Entry& entry) const {
  if (field<U32>(entry.header) != kLocalHeader) damaged(name, " is not where the directory says");
  const U64 start = entry.header + 30 + field<U16>(entry.header + 26) + field<U16>(entry.header + 28);
  return bytes(start, entry.size) - mapping_.data();
}

Record Archive::record(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) damaged("it lacks ", name);
  const Entry& entry = found->second;
  if (!entry.is_stored) damaged(name, " is compressed");
  return {name, mapping_.data() + start_of(name, entry), int64_t(entry.size), entry.checksum};
}

void Archive::verify(const std::vector<Record>& records) const {
  if (!kVerifies) return;
  std::vector<FileRange> ranges;
  for (const Record& each : records) {
    ranges.push_back({U64(each.data - mapping_.data()), U64(each.size), each.checksum});
  }
  if (const auto number = mapping_.first_damaged(ranges)) refuse_checksum(records[*number]);
}

void Archive::require_unchanged() const {
  if (mapping_.is_unchanged(contents_)) return;
  throw Error(RECEXPORT_BAD_FILE,
              "has been written into since it was opened, as by cp: open it again, and next time replace it with mv");
}

}  // namespace recexport
