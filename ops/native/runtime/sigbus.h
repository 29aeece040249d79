// Surviving a read of a mapped file that has been truncated.
#pragma once

#include <cstddef>

namespace recexport {

// After a SIGBUS in this mapping all of it reads as zeros, and the thread goes on. Its owner must notice that.
void zero_on_sigbus(char* start, std::size_t length);
void forget_for_sigbus(char* start);

}  // namespace recexport
