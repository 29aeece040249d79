// recexport_run_many for the back end for Triton, whose clients may cancel a request while it waits for its call.
#pragma once

#include "recexport.h"

namespace recexport {

// Is asked once for each request, just before its call. One that it withdraws is neither computed nor answered.
using Withdraw = bool (*)(void* context, size_t request);

recexport_status run_many(const recexport_model* model, const recexport_input* inputs, size_t input_count,
                          size_t request_count, int32_t threads, Withdraw withdraw, recexport_answer answer,
                          void* context);

}  // namespace recexport
