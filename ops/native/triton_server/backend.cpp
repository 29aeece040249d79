// recexport's back end for Triton Inference Server. docs/serving.md has the layout of its tensors.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

#include "errors.h"
#include "served.h"
#include "withdrawal.h"

namespace triton {
namespace {

uint64_t now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// For an error that there is nobody to tell of, such as that a client has gone.
void ignore(Error* error) {
  if (error) TRITONSERVER_ErrorDelete(error);
}

void require_cpu(MemoryType memory, const char* name) {
  if (memory == kGpu)
    throw Failure(kInvalidArgument, std::string(name) + " is in a GPU's memory, and the model is not");
}

// The requests that Triton has gathered for one instance.
class Execution {
 public:
  Execution(Instance* instance, const Served& served) : instance_(instance), served_(served) {}

  void run(Request** requests, uint32_t count) noexcept {
    for (uint32_t at = 0; at < count; ++at) {
      if (answered_as_cancelled(requests[at])) continue;
      if (Error* error = error_of([&] { take(requests[at]); })) {
        inputs_.resize(requests_.size() * served_.input_ranks.size());
        fail(requests[at], error);
      }
    }
    compute_start_ = now();
    if (recexport::run_many(served_.model.get(), inputs_.data(), served_.input_ranks.size(), requests_.size(),
                            served_.threads, on_turn, on_answer, this)) {
      for (Request* request : requests_) fail(request, TRITONSERVER_ErrorNew(kInternal, recexport_last_error()));
    }
  }

 private:
  bool answered_as_cancelled(Request* request) {
    bool is_cancelled = false;
    ignore(TRITONBACKEND_RequestIsCancelled(request, &is_cancelled));
    if (is_cancelled) fail(request, TRITONSERVER_ErrorNew(kCancelled, "the request was cancelled"));
    return is_cancelled;
  }

  void take(Request* request) {
    for (size_t at = 0; at < served_.input_ranks.size(); ++at)
      inputs_.push_back({tensor_of(request, at), nullptr, 0, 0});
    requests_.push_back(request);
  }

  recexport_tensor tensor_of(Request* request, size_t number) {
    const char* const name = recexport_input_name(served_.model.get(), number);
    Input* input;
    const int64_t* shape;
    int type;
    uint32_t rank, parts;
    uint64_t bytes;
    check(TRITONBACKEND_RequestInput(request, name, &input));
    check(TRITONBACKEND_InputProperties(input, nullptr, &type, &shape, &rank, &bytes, &parts));
    const int dtype = int(std::find(std::begin(kTypes), std::end(kTypes), type) - kTypes);
    recexport_tensor tensor{nullptr, dtype, served_.input_ranks[number], {}};
    if (rank <= uint32_t(tensor.rank) || tensor.rank > RECEXPORT_MAX_RANK || shape[0] != 1) {
      throw Failure(kInvalidArgument, std::string(name) + " must have a first dimension of 1, before its own shape");
    }
    std::copy_n(shape + 1, tensor.rank, tensor.shape);
    // The server checks this too, but a product that wraps can pass there.
    const double size = TRITONSERVER_DataTypeByteSize(type);
    if (std::accumulate(shape, shape + rank, size, std::multiplies<double>()) != double(bytes)) {
      throw Failure(kInvalidArgument, std::string(name) + " has " + std::to_string(bytes) + " bytes, unlike its shape");
    }
    tensor.data = copy_of(input, parts, bytes, name);
    return tensor;
  }

  // An input comes in parts, at any alignment, and a client can still write to one in shared memory.
  void* copy_of(Input* input, uint32_t parts, uint64_t bytes, const char* name) {
    char* const copy = copies_.emplace_back(new char[bytes]).get();
    for (uint64_t part = 0, filled = 0, size; part < parts; ++part, filled += size) {
      const void* data;
      MemoryType memory = kCpu;
      int64_t device = 0;
      check(TRITONBACKEND_InputBuffer(input, uint32_t(part), &data, &size, &memory, &device));
      require_cpu(memory, name);
      if (size) std::memcpy(copy + filled, data, size);
    }
    return copy;
  }

  // The requests may take several calls, and a client may give up during an earlier one.
  static bool on_turn(void* self, size_t number) {
    Execution& execution = *static_cast<Execution*>(self);
    return execution.answered_as_cancelled(execution.requests_[number]);
  }

  static void on_answer(void* self, size_t number, size_t together, recexport_status status,
                        const recexport_tensor* outputs) {
    static_cast<Execution*>(self)->answer(number, together, status, outputs);
  }

  void answer(size_t number, size_t together, recexport_status status, const recexport_tensor* outputs) {
    if (!unanswered_) compute_end_ = now(), unanswered_ = together;
    const bool is_last = --unanswered_ == 0;
    if (status) {
      const ErrorCode code = status == RECEXPORT_BAD_INPUT ? kInvalidArgument : kInternal;
      fail(requests_[number], TRITONSERVER_ErrorNew(code, recexport_last_error()));
    } else {
      if (is_last) {
        ignore(TRITONBACKEND_ModelInstanceReportBatchStatistics(instance_, together, start_, compute_start_,
                                                                compute_end_, now()));
      }
      respond(requests_[number], outputs);
    }
    if (is_last) start_ = compute_start_ = now();
  }

  void respond(Request* request, const recexport_tensor* outputs) {
    Response* response = nullptr;
    Error* const error = error_of([&] {
      uint32_t count;
      check(TRITONBACKEND_ResponseNew(&response, request)), check(TRITONBACKEND_RequestOutputCount(request, &count));
      for (size_t number = 0; const char* name = recexport_output_name(served_.model.get(), number); ++number) {
        for (uint32_t at = 0; at < count; ++at) {
          const char* wanted;
          check(TRITONBACKEND_RequestOutputName(request, at, &wanted));
          if (std::strcmp(name, wanted) == 0) add_output(response, name, outputs[number]);
        }
      }
    });
    finish(request, response, error);
  }

  static void add_output(Response* response, const char* name, const recexport_tensor& tensor) {
    int64_t shape[RECEXPORT_MAX_RANK + 2] = {1, 1};
    std::copy_n(tensor.shape, tensor.rank, shape + 1);
    const int type = kTypes[tensor.dtype], rank = std::max(tensor.rank, 1) + 1;
    const uint64_t bytes =
        std::accumulate(shape, shape + rank, uint64_t(TRITONSERVER_DataTypeByteSize(type)), std::multiplies());
    Output* output;
    void* buffer;
    MemoryType memory = kCpu;
    int64_t device = 0;
    check(TRITONBACKEND_ResponseOutput(response, &output, name, type, shape, rank));
    check(TRITONBACKEND_OutputBuffer(output, &buffer, bytes, &memory, &device));
    require_cpu(memory, name);
    if (bytes) std::memcpy(buffer, tensor.data, bytes);
  }

  void fail(Request* request, Error* error) {
    Response* response = nullptr;
    ignore(TRITONBACKEND_ResponseNew(&response, request));
    finish(request, response, error);
  }

  // The statistics come first, so that a client that has its answer finds it counted.
  void finish(Request* request, Response* response, Error* error) {
    ignore(TRITONBACKEND_ModelInstanceReportStatistics(instance_, request, !error, start_, compute_start_,
                                                       std::max(compute_start_, compute_end_), now()));
    if (response) ignore(TRITONBACKEND_ResponseSend(response, kFinalResponse, error));
    ignore(error), ignore(TRITONBACKEND_RequestRelease(request, kReleaseAll));
  }

  Instance* const instance_;
  const Served& served_;
  std::vector<Request*> requests_;
  std::vector<recexport_input> inputs_;
  std::vector<std::unique_ptr<char[]>> copies_;
  size_t unanswered_ = 0;  // of the call that has just ended
  uint64_t start_ = now(), compute_start_ = start_, compute_end_ = start_;
};

void require_known_api() {
  uint32_t major, minor;
  check(TRITONBACKEND_ApiVersion(&major, &minor));
  // The release before had the same number, and no cancellation.
  if (major == kApiMajor && minor >= kApiMinor && TRITONBACKEND_RequestIsCancelled) return;
  throw Failure(
      kUnsupported,
      recexport::text("recexport's back end needs the backend API ", kApiMajor, ".", kApiMinor, " or a later ",
                      kApiMajor, ".x, with cancellation, and this server has ", major, ".", minor, ": ",
                      major > kApiMajor ? "upgrade recexport, or use an older Triton"
                                        : recexport::text("use Triton ", kFirstRelease, " or later")));
}

Served* served_of(Model* model) {
  void* state;
  check(TRITONBACKEND_ModelState(model, &state));
  return static_cast<Served*>(state);
}

}  // namespace

extern "C" {

RECEXPORT_API Error* TRITONBACKEND_Initialize(Backend*) { return error_of(require_known_api); }

RECEXPORT_API Error* TRITONBACKEND_ModelInitialize(Model* model) {
  return error_of([&] {
    auto served = std::make_unique<Served>(model);
    check(TRITONBACKEND_ModelSetState(model, served.get())), served.release();
  });
}

RECEXPORT_API Error* TRITONBACKEND_ModelFinalize(Model* model) {
  return error_of([&] { delete served_of(model); });
}

RECEXPORT_API Error* TRITONBACKEND_ModelInstanceExecute(Instance* instance, Request** requests, uint32_t count) {
  return error_of([&] {
    Model* model;
    check(TRITONBACKEND_ModelInstanceModel(instance, &model));
    Execution(instance, *served_of(model)).run(requests, count);
  });
}

}  // extern "C"

}  // namespace triton
