// The one exception of the library. The entry points turn it into a status and a message.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "recexport.h"

namespace recexport {

struct Error : std::runtime_error {
  recexport_status status;
  int system_error;

  Error(recexport_status status, const std::string& message, int system_error = 0)
      : std::runtime_error(message), status(status), system_error(system_error) {}
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::string all;
  const auto append = [&](const auto& part) {
    if constexpr (std::is_integral_v<std::decay_t<decltype(part)>>) all += std::to_string(part);
    else all += part;
  };
  (append(parts), ...);
  return all;
}

inline std::string in_quotes(std::string_view name) { return text("'", name, "'"); }

// The first few names, in quotes.
inline std::string some_of(const std::vector<std::string>& names) {
  std::string all;
  for (std::size_t at = 0; at < names.size() && at <= 8; ++at) {
    all += text(at ? ", " : "", at < 8 ? in_quotes(names[at]) : "...");
  }
  return all;
}

// These take their parts by value, so that a loop that may call one keeps its variables in registers.
template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void bad_input(Parts... parts) {
  throw Error(RECEXPORT_BAD_INPUT, text(parts...));
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void bad_shapes(Parts... parts) {
  bad_input("the batch does not fit the model's shapes: ", parts...);
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void damaged(Parts... parts) {
  throw Error(RECEXPORT_BAD_FILE, text("is truncated or damaged: ", parts...));
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void unsupported(Parts... parts) {
  throw Error(RECEXPORT_UNSUPPORTED, text(parts...));
}

}  // namespace recexport
