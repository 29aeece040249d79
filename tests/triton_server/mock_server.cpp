// Stands in for Triton, where the real one cannot be made to have another version, or to cancel at a given moment.
//
//   mock_server BACKEND MAJOR MINOR [MODEL_FOLDER CONFIG_JSON ROWS:CANCELLED_AFTER...]
//
// It hands the back end all of the requests at once. Each row of request N holds the float N. A request counts as
// cancelled once that many responses have been sent. With -DBARE, it has only what it takes to refuse a version.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <deque>
#include <string>
#include <vector>

struct Error {
  int code;
  std::string message;
};

struct Request {
  int number, cancelled_after;
  int64_t shape[3];
  std::vector<float> input, output;
};

char** arguments;
void* state;
int sent = 0;

#define DEFINE(NAME, PARAMETERS, ...) \
  extern "C" Error* NAME PARAMETERS { \
    __VA_ARGS__;                      \
    return nullptr;                   \
  }

extern "C" Error* TRITONSERVER_ErrorNew(int code, const char* message) { return new Error{code, message}; }
DEFINE(TRITONBACKEND_ApiVersion, (int* major, int* minor), *major = atoi(arguments[2]), *minor = atoi(arguments[3]))

#ifndef BARE
extern "C" uint32_t TRITONSERVER_DataTypeByteSize(int) { return sizeof(float); }
DEFINE(TRITONSERVER_ErrorDelete, (Error * error), delete error)
DEFINE(TRITONSERVER_MessageDelete, ())
DEFINE(TRITONSERVER_MessageSerializeToJson, (char* message, char** text, size_t* bytes), *text = message,
       *bytes = std::string(message).size())
DEFINE(TRITONBACKEND_ModelRepository, (void*, int*, char** folder), *folder = arguments[4])
DEFINE(TRITONBACKEND_ModelVersion, (void*, uint64_t* version), *version = 1)
DEFINE(TRITONBACKEND_ModelConfig, (void*, int, char** message), *message = arguments[5])
DEFINE(TRITONBACKEND_ModelState, (void*, void** found), *found = state)
DEFINE(TRITONBACKEND_ModelSetState, (void*, void* given), state = given)
DEFINE(TRITONBACKEND_ModelInstanceModel, ())
DEFINE(TRITONBACKEND_ModelInstanceReportStatistics, ())
DEFINE(TRITONBACKEND_ModelInstanceReportBatchStatistics, (void*, int requests), printf("call %d\n", requests))
DEFINE(TRITONBACKEND_RequestIsCancelled, (Request * of, bool* is), *is = sent >= of->cancelled_after)
DEFINE(TRITONBACKEND_RequestInput, (Request * of, char*, Request** input), *input = of)
DEFINE(TRITONBACKEND_RequestOutputCount, (Request*, int* count), *count = 1)
DEFINE(TRITONBACKEND_RequestOutputName, (Request*, int, const char** name), *name = "output")
DEFINE(TRITONBACKEND_RequestRelease, (Request * of), printf("release %d\n", of->number))
DEFINE(TRITONBACKEND_InputProperties,
       (Request * of, char**, int* type, int64_t** shape, int* rank, size_t* bytes, int* parts), *type = 11,
       *shape = of->shape, *rank = 3, *bytes = of->input.size() * sizeof(float), *parts = 1)
DEFINE(TRITONBACKEND_InputBuffer, (Request * of, int, void** data, size_t* bytes), *data = of->input.data(),
       *bytes = of->input.size() * sizeof(float))
DEFINE(TRITONBACKEND_ResponseNew, (Request * *response, Request* of), *response = of)
DEFINE(TRITONBACKEND_ResponseOutput, (Request * of, Request** output), *output = of)
DEFINE(TRITONBACKEND_OutputBuffer, (Request * of, void** data, size_t bytes), of->output.resize(bytes / sizeof(float)),
       *data = of->output.data())

extern "C" Error* TRITONBACKEND_ResponseSend(Request* of, int, Error* error) {
  printf("response %d %d", of->number, error ? error->code : 0), ++sent;
  for (float value : of->output) printf(" %g", value);
  return puts(""), nullptr;
}
#endif

int main(int count, char** given) {
  arguments = given;
  void* const backend = dlopen(given[1], RTLD_NOW | RTLD_LOCAL);  // as Triton does
  if (!backend) return puts(dlerror()), 1;
  const auto call = [&](const char* name, auto... rest) {
    Error* const error = reinterpret_cast<Error* (*)(void*, decltype(rest)...)>(dlsym(backend, name))(nullptr, rest...);
    if (error) printf("error %d %s\n", error->code, error->message.c_str()), exit(0);
  };
  call("TRITONBACKEND_Initialize");
  if (count == 4) return 0;
  std::deque<Request> requests;
  std::vector<Request*> batch;
  for (int number = 0, rows, after; 6 + number < count; ++number) {
    sscanf(given[6 + number], "%d:%d", &rows, &after);
    batch.push_back(&requests.emplace_back(Request{number, after, {1, rows, 1}, std::vector<float>(rows, number)}));
  }
  call("TRITONBACKEND_ModelInitialize");
  call("TRITONBACKEND_ModelInstanceExecute", batch.data(), uint32_t(batch.size()));
  call("TRITONBACKEND_ModelFinalize");
}
