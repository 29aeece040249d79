// Reading JSON that may be damaged. Every accessor checks a type and a range, and an error names the field.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace recexport {

using std::int64_t;

// No size, stride or offset in a file is larger, so that sums of a few cannot overflow.
constexpr int64_t kLargest = int64_t(1) << 46;

// The product of two such numbers. One above kLargest is refused as damage.
int64_t times(int64_t a, int64_t b);

class Fields {
 public:
  static Fields parse(std::string_view json, const std::string& name);

  bool has(const std::string& name) const;  // and it is not null
  Fields operator[](const std::string& name) const;
  std::vector<Fields> list() const;
  std::vector<std::string> names() const;  // of an object's fields, null ones too
  bool is_number() const;
  bool is_empty() const;

  int64_t number(int64_t least = 0, int64_t most = kLargest) const;
  std::vector<int64_t> numbers(int64_t least = 0, int64_t most = kLargest) const;
  std::size_t index(std::size_t count) const { return std::size_t(number(0, int64_t(count) - 1)); }
  float real() const;  // a number, "inf", "-inf" or "nan"
  bool flag() const;
  const std::string& word() const;
  std::vector<std::string> words() const;
  int choice(std::initializer_list<std::string_view> names) const;

  [[noreturn]] void refuse(const std::string& why) const;
  void require(bool holds, const char* otherwise) const {
    if (!holds) refuse(otherwise);
  }

 private:
  Fields(std::shared_ptr<const void> node, std::string path) : node_(std::move(node)), path_(std::move(path)) {}

  std::shared_ptr<const void> node_;  // which keeps the whole document alive
  std::string path_;
};

}  // namespace recexport
