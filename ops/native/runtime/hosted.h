// Entry points for library.py and tensors.py alone, which may change with any release. They let torch's process bring
// its own weights and threads, and run a plan's functions one at a time.
#pragma once

#include "recexport.h"

extern "C" {

// A file that the host reads its weights from. The mapping is private, and outlives the descriptor.
struct recexport_hosted_file;
RECEXPORT_API recexport_status recexport_hosted_map(int descriptor, recexport_hosted_file** file, void** data,
                                                    size_t* size);
RECEXPORT_API void recexport_hosted_unmap(recexport_hosted_file* file);
// Fails if the file has been written into since it was mapped.
RECEXPORT_API recexport_status recexport_hosted_unchanged(const recexport_hosted_file* file);
// `ranges` has an offset, a size and a CRC-32 for each. `first` gets the first whose checksum differs, or `count`.
RECEXPORT_API recexport_status recexport_hosted_first_damaged(const recexport_hosted_file* file, const uint64_t* ranges,
                                                              size_t count, size_t* first);

// `weights` are in the plan's order. They must outlive the model, and `files` are those that hold any of them. With a
// schema, the plan has one function, which takes any spelling of a request.
RECEXPORT_API recexport_status recexport_hosted_open(const char* plan, const void* literals, size_t literal_bytes,
                                                     const char* schema, const recexport_tensor* weights,
                                                     size_t weight_count, const recexport_hosted_file* const* files,
                                                     size_t file_count, recexport_model** model);

// Converts elements from one recexport_dtype to another, for the floats that NumPy lacks.
RECEXPORT_API void recexport_hosted_convert(const void* from, int32_t from_dtype, void* to, int32_t to_dtype,
                                            size_t count);

// Checks an update of weights that the host holds and will write itself. `plan` names the weights, and has the tables
// and the schema's "state_dict". `weights` are their values now, and `first` those before any update. Only those that
// are replaced are read, and for each of them `keeps` is set to whether a later check still needs its `first`.
RECEXPORT_API recexport_status recexport_hosted_check_update(const char* plan, const recexport_tensor* weights,
                                                             const recexport_tensor* first,
                                                             const recexport_change* changes, size_t count,
                                                             bool* keeps);

// Where the host keeps the address of a table's memory, and what that was when the model opened.
struct recexport_hosted_watch {
  const void* const* slot;
  const void* address;
};
constexpr int kHostedMoved = 7;  // a status: a table is no longer where the model would read it

// The arguments of `recexport_run` in one, since ctypes converts each. The inputs follow it, and then the outputs.
struct recexport_hosted_call {
  const recexport_model* model;
  int32_t function, threads;
  int32_t input_count, output_count;
  // OpenMP's GOMP_parallel, or NULL for the library's own threads.
  void (*parallel)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
  const recexport_hosted_watch* watches;
  size_t watch_count;
  double* seconds;  // NULL, or a sum for each step of a region and for each other call
  size_t timer_count;
};
RECEXPORT_API int recexport_hosted_run(recexport_hosted_call* call);

// The same for Python's own objects, which spares Python packing them. It holds Python's lock but for the run itself.
struct recexport_hosted_python {
  const void* exchange;                                    // torch's DLPackExchangeAPI
  void *tensor_type, *spelled_type, *is_neg, *yes, *none;  // Python's objects
  recexport_hosted_call call;                              // whose threads and counts are not read
};
constexpr int kHostedNotPlain = 8;  // a status: an object is not a plain, contiguous tensor on the CPU
// `inputs` is a tuple of tensors and `Spelled`s, and `outputs` one of tensors.
RECEXPORT_API int recexport_hosted_run_objects(const recexport_hosted_python* host, void* inputs, void* outputs,
                                               int32_t threads);
}
