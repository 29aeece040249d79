// The part of Triton Inference Server's C interface for back ends that we use. No package ships its header. The server
// defines these functions; each returns an error, which is null on success.
#pragma once

#include <cstddef>
#include <cstdint>

namespace triton {

struct Error;
struct Message;
struct Model;
struct Instance;
struct Request;
struct Response;
struct Input;
struct Output;

enum ErrorCode { kInternal = 1, kInvalidArgument = 3 };
enum MemoryType { kCpu = 0, kGpu = 2 };
// Triton's number for each recexport_dtype.
constexpr int kTypes[] = {11, 9, 8, 1, 12, 10, 14, 7, 6, 2};
constexpr uint32_t kFinalResponse = 1, kReleaseAll = 1;

extern "C" {
Error* TRITONSERVER_ErrorNew(ErrorCode, const char* message);
void TRITONSERVER_ErrorDelete(Error*);
const char* TRITONSERVER_ErrorMessage(Error*);
Error* TRITONSERVER_MessageSerializeToJson(Message*, const char** text, size_t* bytes);
Error* TRITONSERVER_MessageDelete(Message*);
uint32_t TRITONSERVER_DataTypeByteSize(int type);

Error* TRITONBACKEND_ModelRepository(Model*, int* kind, const char** folder);
Error* TRITONBACKEND_ModelVersion(Model*, uint64_t* version);
Error* TRITONBACKEND_ModelConfig(Model*, uint32_t config_version, Message** config);
Error* TRITONBACKEND_ModelState(Model*, void** state);
Error* TRITONBACKEND_ModelSetState(Model*, void* state);
Error* TRITONBACKEND_ModelInstanceModel(Instance*, Model**);
Error* TRITONBACKEND_ModelInstanceReportStatistics(Instance*, Request*, bool success, uint64_t start,
                                                   uint64_t compute_start, uint64_t compute_end, uint64_t end);
Error* TRITONBACKEND_ModelInstanceReportBatchStatistics(Instance*, uint64_t batch_size, uint64_t start,
                                                        uint64_t compute_start, uint64_t compute_end, uint64_t end);

Error* TRITONBACKEND_RequestInput(Request*, const char* name, Input**);
Error* TRITONBACKEND_RequestOutputCount(Request*, uint32_t* count);
Error* TRITONBACKEND_RequestOutputName(Request*, uint32_t index, const char** name);
Error* TRITONBACKEND_RequestRelease(Request*, uint32_t flags);
Error* TRITONBACKEND_InputProperties(Input*, const char** name, int* type, const int64_t** shape, uint32_t* rank,
                                     uint64_t* bytes, uint32_t* buffer_count);
Error* TRITONBACKEND_InputBuffer(Input*, uint32_t index, const void** buffer, uint64_t* bytes, MemoryType*,
                                 int64_t* device);

Error* TRITONBACKEND_ResponseNew(Response**, Request*);
Error* TRITONBACKEND_ResponseOutput(Response*, Output**, const char* name, int type, const int64_t* shape,
                                    uint32_t rank);
Error* TRITONBACKEND_OutputBuffer(Output*, void** buffer, uint64_t bytes, MemoryType*, int64_t* device);
Error* TRITONBACKEND_ResponseSend(Response*, uint32_t flags, Error*);
}

}  // namespace triton
