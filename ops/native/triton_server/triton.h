// The part of Triton Inference Server's C interface for back ends that we use. No package ships its header. The server
// defines these functions; each returns an error, which is null on success.
#pragma once

#include <cstddef>
#include <cstdint>

namespace triton {

struct Error;
struct Message;
struct Backend;
struct Model;
struct Instance;
struct Request;
struct Response;
struct Input;
struct Output;

// The first version of the interface with all of these functions, and the release that brought it.
constexpr uint32_t kApiMajor = 1, kApiMinor = 16;
constexpr char kFirstRelease[] = "23.10";

enum ErrorCode { kInternal = 1, kInvalidArgument = 3, kUnsupported = 5, kCancelled = 7 };
enum MemoryType { kCpu = 0, kGpu = 2 };
// Triton's number for each recexport_dtype, or 0 where it has no such type.
constexpr int kTypes[] = {11, 9, 8, 1, 12, 10, 14, 7, 6, 2, 3, 4, 5, 0, 0, 0, 0, 0, 0};
constexpr uint32_t kFinalResponse = 1, kReleaseAll = 1;

extern "C" {
Error* TRITONSERVER_ErrorNew(ErrorCode, const char* message);
Error* TRITONBACKEND_ApiVersion(uint32_t* major, uint32_t* minor);

// Triton binds all of a back end's symbols as it opens it. These may be missing, so that it gets to hear which version
// we need.
#define WEAK __attribute__((weak))
WEAK void TRITONSERVER_ErrorDelete(Error*);
WEAK const char* TRITONSERVER_ErrorMessage(Error*);
WEAK Error* TRITONSERVER_MessageSerializeToJson(Message*, const char** text, size_t* bytes);
WEAK Error* TRITONSERVER_MessageDelete(Message*);
WEAK uint32_t TRITONSERVER_DataTypeByteSize(int type);

WEAK Error* TRITONBACKEND_ModelRepository(Model*, int* kind, const char** folder);
WEAK Error* TRITONBACKEND_ModelVersion(Model*, uint64_t* version);
WEAK Error* TRITONBACKEND_ModelConfig(Model*, uint32_t config_version, Message** config);
WEAK Error* TRITONBACKEND_ModelState(Model*, void** state);
WEAK Error* TRITONBACKEND_ModelSetState(Model*, void* state);
WEAK Error* TRITONBACKEND_ModelInstanceModel(Instance*, Model**);
WEAK Error* TRITONBACKEND_ModelInstanceReportStatistics(Instance*, Request*, bool success, uint64_t start,
                                                        uint64_t compute_start, uint64_t compute_end, uint64_t end);
WEAK Error* TRITONBACKEND_ModelInstanceReportBatchStatistics(Instance*, uint64_t batch_size, uint64_t start,
                                                             uint64_t compute_start, uint64_t compute_end,
                                                             uint64_t end);

WEAK Error* TRITONBACKEND_RequestIsCancelled(Request*, bool* is_cancelled);
WEAK Error* TRITONBACKEND_RequestInput(Request*, const char* name, Input**);
WEAK Error* TRITONBACKEND_RequestOutputCount(Request*, uint32_t* count);
WEAK Error* TRITONBACKEND_RequestOutputName(Request*, uint32_t index, const char** name);
WEAK Error* TRITONBACKEND_RequestRelease(Request*, uint32_t flags);
WEAK Error* TRITONBACKEND_InputProperties(Input*, const char** name, int* type, const int64_t** shape, uint32_t* rank,
                                          uint64_t* bytes, uint32_t* buffer_count);
WEAK Error* TRITONBACKEND_InputBuffer(Input*, uint32_t index, const void** buffer, uint64_t* bytes, MemoryType*,
                                      int64_t* device);

WEAK Error* TRITONBACKEND_ResponseNew(Response**, Request*);
WEAK Error* TRITONBACKEND_ResponseOutput(Response*, Output**, const char* name, int type, const int64_t* shape,
                                         uint32_t rank);
WEAK Error* TRITONBACKEND_OutputBuffer(Output*, void** buffer, uint64_t bytes, MemoryType*, int64_t* device);
WEAK Error* TRITONBACKEND_ResponseSend(Response*, uint32_t flags, Error*);
#undef WEAK
}

}  // namespace triton
