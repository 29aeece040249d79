// For libFuzzer. An input is the length of a request in four bytes, the request, and a file.
#include <sys/mman.h>
#include <unistd.h>

#include "wire.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const int file = memfd_create("model", 0);
  static const std::string path = "/proc/self/fd/" + std::to_string(file);
  uint32_t length;
  if (size < sizeof length) return 0;
  std::memcpy(&length, data, sizeof length), data += sizeof length, size -= sizeof length;
  if (length > size || ftruncate(file, 0) || pwrite(file, data + length, size - length, 0) < 0) return 0;

  recexport_model* model;
  if (recexport_open(path.c_str(), 0, &model)) return 0;
  const Request request({data, length});
  std::string answer;
  request.run(model, 1, answer);

  float values[8] = {1, -2, 3};
  const int64_t row = 1;
  const recexport_change change{nullptr, "item_table", {values, RECEXPORT_FLOAT32, 2, {1, 8}}, &row};
  if (!recexport_update(model, &change, 1)) request.run(model, 1, answer);
  recexport_close(model);
  return 0;
}
