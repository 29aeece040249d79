/* Runs a file that recexport's compile().save() wrote, with no Python and no torch. docs/serving.md has a tour.
 *
 * Any number of threads may use one model at once, until recexport_close. A process may fork at any time.
 *
 * Reading a mapped file that has been truncated raises SIGBUS. So recexport_open installs a handler, which turns that
 * into RECEXPORT_BAD_FILE, and passes any other SIGBUS on to the handler that was there before.
 */
#ifndef RECEXPORT_H
#define RECEXPORT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RECEXPORT_API __attribute__((visibility("default")))
#define RECEXPORT_MAX_RANK 8

typedef struct recexport_model recexport_model;

typedef enum recexport_status {
  RECEXPORT_OK = 0,
  RECEXPORT_BAD_INPUT = 1,   /* a request or an update does not fit the model, which is as it was */
  RECEXPORT_BAD_FILE = 2,    /* the file is damaged, is not one of recexport's, or was overwritten while open */
  RECEXPORT_UNSUPPORTED = 3, /* the file is sound, but needs torch or a newer library */
  RECEXPORT_IO_ERROR = 4,    /* the file cannot be read; errno says why */
  RECEXPORT_NO_MEMORY = 5
} recexport_status;

typedef enum recexport_dtype {
  RECEXPORT_FLOAT32 = 0,
  RECEXPORT_INT64 = 1,
  RECEXPORT_INT32 = 2,
  RECEXPORT_BOOL = 3,
  RECEXPORT_FLOAT64 = 4,
  RECEXPORT_FLOAT16 = 5,
  RECEXPORT_BFLOAT16 = 6,
  RECEXPORT_INT16 = 7,
  RECEXPORT_INT8 = 8,
  RECEXPORT_UINT8 = 9,
  RECEXPORT_UINT16 = 10,
  RECEXPORT_UINT32 = 11,
  RECEXPORT_UINT64 = 12,
  RECEXPORT_COMPLEX64 = 13, /* a real and then an imaginary float32 */
  RECEXPORT_COMPLEX128 = 14,
  RECEXPORT_FLOAT8_E4M3FN = 15,
  RECEXPORT_FLOAT8_E5M2 = 16,
  RECEXPORT_FLOAT8_E4M3FNUZ = 17,
  RECEXPORT_FLOAT8_E5M2FNUZ = 18
} recexport_dtype;

/* Elements in row-major order, with no gaps, and aligned to their size, or for complex128 to 8 bytes. */
typedef struct recexport_tensor {
  void* data;
  int32_t dtype; /* a recexport_dtype */
  int32_t rank;
  int64_t shape[RECEXPORT_MAX_RANK];
} recexport_tensor;

/* One of the schema's inputs, which is only read. Integers may be of any recexport_dtype. Leave the other fields zero
 * unless the request is spelled otherwise than the schema says. */
typedef struct recexport_input {
  recexport_tensor tensor;
  /* On `lengths`: the request's own keys, in the order of its values, weights, lengths and strides. It may have more
   * than the schema, and may lack the unread ones. On `inverse`: the keys of its rows. */
  const char* const* keys;
  int32_t key_count;
  /* On `lengths`: nonzero if the tensor holds offsets, which start at 0 and are one more than the bags. */
  int32_t holds_offsets;
} recexport_input;

/* New values for a weight, or for rows of a table. */
typedef struct recexport_change {
  const char* weight; /* the name of a weight, or NULL */
  const char* table;  /* or else the name of a table */
  /* For a weight, its shape and its type, or any floating type in place of another. For a table, [rows, dim] floats,
   * which are quantized as the table is. */
  recexport_tensor values;
  const int64_t* rows; /* a row number for each row of `values`, or NULL for the whole table */
} recexport_change;

enum {
  RECEXPORT_VERIFY_TABLES = 1, /* the default: check the tables' checksums, which reads the whole file */
  RECEXPORT_TRUST_TABLES = 2   /* check only the other records, so that opening reads no table */
};

/* What went wrong in this thread's last call that failed, as UTF-8. It lasts until the next one that fails. */
RECEXPORT_API const char* recexport_last_error(void);

/* The kernels that this CPU gets: "avx512", "avx2" or "plain". */
RECEXPORT_API const char* recexport_instruction_set(void);

/* The CPUs that the process may use: those in its affinity mask, or its cgroups' quota, rounded up, if that is less. */
RECEXPORT_API int32_t recexport_usable_cpus(void);

/* Maps the file, checks it, and packs its dense weights. Tables are read where they lie.
 *
 * The file may then be renamed, replaced by a rename, or deleted. Once it has been written into, as by cp, each call
 * fails with RECEXPORT_BAD_FILE. */
RECEXPORT_API recexport_status recexport_open(const char* path, uint32_t flags, recexport_model** model);
RECEXPORT_API void recexport_close(recexport_model* model);

/* The schema as JSON, and the names in it. These strings last as long as the model. An index past the end is NULL. */
RECEXPORT_API const char* recexport_schema(const recexport_model* model);
RECEXPORT_API size_t recexport_input_count(const recexport_model* model);
RECEXPORT_API size_t recexport_output_count(const recexport_model* model);
RECEXPORT_API const char* recexport_input_name(const recexport_model* model, size_t index);
RECEXPORT_API const char* recexport_output_name(const recexport_model* model, size_t index);

/* A weight's name, and its type and shape. If weight->data is not NULL, its values are copied there. */
RECEXPORT_API size_t recexport_weight_count(const recexport_model* model);
RECEXPORT_API const char* recexport_weight_name(const recexport_model* model, size_t index);
RECEXPORT_API recexport_status recexport_weight(const recexport_model* model, const char* name,
                                                recexport_tensor* weight);

/* Checks a request and answers it, on at most `threads` threads: 0 means recexport_usable_cpus() as of the first
 * call. Inputs and outputs are in the schema's order.
 *
 * An output whose data is NULL is filled in, and the caller passes its data to recexport_free. Any other is written
 * in place, and must have the result's type and shape. After a failure there is nothing to free. */
RECEXPORT_API recexport_status recexport_run(const recexport_model* model, const recexport_input* inputs,
                                             size_t input_count, recexport_tensor* outputs, size_t output_count,
                                             int32_t threads);
RECEXPORT_API void recexport_free(void* data);

/* Takes the answer to request number `request`, which ran in one call of `together` requests. The outputs last until it
 * returns. After a failure they are NULL, and recexport_last_error() has the message. */
typedef void (*recexport_answer)(void* context, size_t request, size_t together, recexport_status status,
                                 const recexport_tensor* outputs);

/* Answers several requests, whose inputs follow each other in `inputs`, `input_count` for each. They run as one call
 * where the plan proves that samples are independent, and else one by one. Either way each gets the outputs or the
 * failure that recexport_run would give it.
 *
 * It calls `answer` on this thread, once for each request and in any order. If it fails itself, it has answered none.
 */
RECEXPORT_API recexport_status recexport_run_many(const recexport_model* model, const recexport_input* inputs,
                                                  size_t input_count, size_t request_count, int32_t threads,
                                                  recexport_answer answer, void* context);

/* Makes all of the changes or none. A call in flight sees all of the old values or all of the new. The values are
 * copied, and the file is never written.
 *
 * It refuses a NaN or an infinity where the file has none, a managed-collision map that is not sorted, and a change to
 * a weight that the model has cached something from, unless that cache is replaced too. */
RECEXPORT_API recexport_status recexport_update(recexport_model* model, const recexport_change* changes, size_t count);

#ifdef __cplusplus
}
#endif

#endif
