// The entry points. No exception leaves them.
#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <shared_mutex>
#include <utility>

#include "cpus.h"
#include "hosted.h"
#include "model.h"
#include "step.h"
#include "update.h"
#include "values.h"
#include "withdrawal.h"

using namespace recexport;

struct recexport_hosted_file {
  std::shared_ptr<const Archive> archive;
};

namespace {

thread_local std::string last_error;

const Model& model_of(const recexport_model* handle) { return *reinterpret_cast<const Model*>(handle); }

void require_given(bool all_are) {
  if (!all_are) bad_input("an argument is null");
}

// A message about a file reads on from `file`.
template <class Work>
recexport_status guarded(const char* file, Work work) noexcept {
  try {
    try {
      const std::shared_lock guard(fork_lock());
      work();
      return RECEXPORT_OK;
    } catch (const Error& error) {
      last_error = text(error.status == RECEXPORT_BAD_INPUT ? "" : text(file, " "), error.what());
      if (error.system_error) errno = error.system_error;
      return error.status;
    }
  } catch (const std::exception&) {  // only allocations throw anything else
    last_error = "out of memory";
    return RECEXPORT_NO_MEMORY;
  }
}

// While a file opens there is no request to blame.
template <class Open>
recexport_model* opened(Open open) {
  try {
    return reinterpret_cast<recexport_model*>(open().release());
  } catch (const Error& error) {
    if (error.status == RECEXPORT_BAD_INPUT) damaged(error.what());
    throw;
  }
}

const char* name_at(const std::vector<std::string>& names, size_t index) {
  return index < names.size() ? names[index].c_str() : nullptr;
}

Team team_of(int threads) {
  if (threads < 0) bad_input("threads must be at least 0, not ", threads);
  static const int cpus = usable_cpus();
  return {std::min(threads > 0 ? threads : cpus, kMostThreads)};
}

// torch sizes its team with no regard for a quota, and each thread of it spins after a call, even one that had no
// share.
Team team_of(const recexport_hosted_call& call) {
  static const int paid_for = int(std::min<double>(std::ceil(cpu_quota()), kMostThreads));
  Team team = team_of(call.threads);
  if (team.size > paid_for) team.size = paid_for;
  else team.parallel = call.parallel;
  return team;
}

// One call of recexport_run_many. The caller's function runs with no lock held.
struct Many {
  const Model& model;
  const recexport_input* inputs;
  Team team;
  recexport_answer answer;
  void* context;
  std::vector<Tensor> outputs = std::vector<Tensor>(model.output_names.size());
  Frame memory = {};

  const recexport_input* inputs_of(std::size_t request) const { return inputs + request * model.input_names.size(); }

  void run(const recexport_input* given) {
    model.run(0, given, model.input_names.size(), outputs.data(), outputs.size(), team);
  }

  void free_outputs() {
    for (Tensor& output : outputs) std::free(std::exchange(output, {}).data);
  }

  void run_alone(std::size_t request) {
    const recexport_status status = guarded("the file", [&] { run(inputs_of(request)); });
    answer(context, request, 1, status, status ? nullptr : outputs.data()), free_outputs();
  }

  // A call that fails is tried again in halves, until each request at fault is alone.
  void run_together(Group group) {
    if (group.size == 1) return run_alone(group.first->number);
    std::vector<Tensor> parts;
    const recexport_status status = guarded("the file", [&] {
      run(model.merger()->joined(group, memory).data());
      parts = model.merger()->split(group, outputs, memory);
    });
    for (std::size_t at = 0; !status && at < group.size; ++at) {
      answer(context, group.first[at].number, group.size, status, &parts[at * outputs.size()]);
    }
    free_outputs();
    if (const std::size_t half = group.size / 2; status) {
      run_together({group.first, half}), run_together({group.first + half, group.size - half});
    }
  }
};

}  // namespace

const char* recexport_last_error(void) { return last_error.c_str(); }

const char* recexport_instruction_set(void) {
  const std::shared_lock guard(fork_lock());
  return kernels().name;
}

int32_t recexport_usable_cpus(void) { return usable_cpus(); }

recexport_status recexport_open(const char* path, uint32_t flags, recexport_model** model) {
  if (model) *model = nullptr;
  return guarded(path, [&] {
    require_given(path && model);
    if (flags & ~uint32_t(RECEXPORT_VERIFY_TABLES | RECEXPORT_TRUST_TABLES)) {
      bad_input("the flags ", flags, " are unknown");
    }
    *model = opened([&] { return open_file(path, flags != RECEXPORT_TRUST_TABLES); });
  });
}

void recexport_close(recexport_model* model) { delete reinterpret_cast<Model*>(model); }

const char* recexport_schema(const recexport_model* model) { return model_of(model).schema_text.c_str(); }
size_t recexport_input_count(const recexport_model* model) { return model_of(model).input_names.size(); }
size_t recexport_output_count(const recexport_model* model) { return model_of(model).output_names.size(); }
size_t recexport_weight_count(const recexport_model* model) { return model_of(model).weight_names.size(); }

const char* recexport_input_name(const recexport_model* model, size_t index) {
  return name_at(model_of(model).input_names, index);
}

const char* recexport_output_name(const recexport_model* model, size_t index) {
  return name_at(model_of(model).output_names, index);
}

const char* recexport_weight_name(const recexport_model* model, size_t index) {
  return name_at(model_of(model).weight_names, index);
}

recexport_status recexport_weight(const recexport_model* model, const char* name, recexport_tensor* weight) {
  return guarded("the file", [&] {
    require_given(model && name && weight);
    model_of(model).read_weight(name, *weight);
  });
}

recexport_status recexport_run(const recexport_model* model, const recexport_input* inputs, size_t input_count,
                               recexport_tensor* outputs, size_t output_count, int32_t threads) {
  return guarded("the file", [&] {
    require_given(model && (inputs || !input_count) && (outputs || !output_count));
    model_of(model).run(0, inputs, input_count, outputs, output_count, team_of(threads));
  });
}

recexport_status recexport_run_many(const recexport_model* model, const recexport_input* inputs, size_t input_count,
                                    size_t request_count, int32_t threads, recexport_answer answer, void* context) {
  const Withdraw never = [](void*, size_t) { return false; };
  return run_many(model, inputs, input_count, request_count, threads, never, answer, context);
}

recexport_status recexport::run_many(const recexport_model* model, const recexport_input* inputs, size_t input_count,
                                     size_t request_count, int32_t threads, Withdraw withdraw, recexport_answer answer,
                                     void* context) {
  std::optional<Many> many;
  std::vector<std::size_t> alone;
  std::vector<Admitted> admitted;
  std::vector<Group> groups;
  const recexport_status status = guarded("the file", [&] {
    require_given(model && answer && (inputs || !input_count || !request_count));
    Team team = team_of(threads);
    team.min_work_factor = 32;  // a server has other work for its cores, which a helper that spins would take
    const Model& own = model_of(model);
    if (input_count != own.input_names.size()) {
      bad_input("the model has ", own.input_names.size(), " inputs, not ", input_count);
    }
    many.emplace(Many{own, inputs, team, answer, context});
    const Merger* const merger = request_count > 1 ? own.merger() : nullptr;
    for (std::size_t request = 0; request < request_count; ++request) {
      std::optional<Admitted> found;
      try {
        if (merger) found = own.admit(request, many->inputs_of(request), many->memory);
      } catch (const Error&) {  // its own call will say why
      }
      found ? admitted.push_back(std::move(*found)) : alone.push_back(request);
    }
    if (merger) groups = merger->grouped(admitted);
  });
  if (status) return status;
  const auto is_withdrawn = [&](const Admitted& request) { return withdraw(context, request.number); };
  for (const Group& group : groups) {
    Admitted* const first = &admitted[group.first - admitted.data()];
    const std::size_t left = std::remove_if(first, first + group.size, is_withdrawn) - first;
    if (left) many->run_together({first, left});
  }
  for (std::size_t request : alone) {
    if (!withdraw(context, request)) many->run_alone(request);
  }
  return RECEXPORT_OK;
}

void recexport_free(void* data) { std::free(data); }

recexport_status recexport_update(recexport_model* model, const recexport_change* changes, size_t count) {
  return guarded("the file", [&] {
    require_given(model && (changes || !count));
    reinterpret_cast<Model*>(model)->update(changes, count);
  });
}

recexport_status recexport_hosted_map(int descriptor, recexport_hosted_file** file, void** data, size_t* size) {
  return guarded("the file", [&] {
    *file = new recexport_hosted_file{std::make_shared<Archive>(fcntl(descriptor, F_DUPFD_CLOEXEC, 0))};
    *data = (*file)->archive->mapping().data(), *size = (*file)->archive->mapping().size();
  });
}

void recexport_hosted_unmap(recexport_hosted_file* file) { delete file; }

recexport_status recexport_hosted_unchanged(const recexport_hosted_file* file) {
  return guarded("the file", [&] { file->archive->require_unchanged(); });
}

recexport_status recexport_hosted_first_damaged(const recexport_hosted_file* file, const uint64_t* ranges, size_t count,
                                                size_t* first) {
  return guarded("the file", [&] {
    const auto* const given = reinterpret_cast<const FileRange*>(ranges);
    *first = file->archive->mapping().first_damaged({given, given + count}).value_or(count);
  });
}

recexport_status recexport_hosted_open(const char* plan, const void* literals, size_t literal_bytes, const char* schema,
                                       const recexport_tensor* weights, size_t weight_count,
                                       const recexport_hosted_file* const* files, size_t file_count,
                                       recexport_model** model) {
  return guarded("the file", [&] {
    *model = opened([&] {
      const Tensor bytes{const_cast<void*>(literals), RECEXPORT_UINT8, 1, {int64_t(literal_bytes)}};
      std::vector<Stored> held;
      for (size_t at = 0; at < weight_count; ++at) {
        check_well_formed(weights[at], "a weight"), held.push_back({weights[at], nullptr});
      }
      Files mapped;
      for (size_t at = 0; at < file_count; ++at) mapped.push_back(files[at]->archive);
      return std::make_unique<Model>(parse_plan(plan), schema, copy_of(bytes, RECEXPORT_UINT8), std::move(held),
                                     std::move(mapped));
    });
  });
}

recexport_status recexport_hosted_check_update(const char* plan, const recexport_tensor* weights,
                                               const recexport_tensor* first, const recexport_change* changes,
                                               size_t count, bool* keeps) {
  return guarded("the program", [&] {
    const Fields fields = Fields::parse(plan, "plan");
    const std::vector<std::string> names = fields["weights"].words();
    std::vector<Stored> now, before;
    for (size_t at = 0; at < names.size(); ++at) now.push_back({weights[at], {}}), before.push_back({first[at], {}});
    const Binding binding(fields, now, {});
    const Update checked(binding, names, before, fields["state_dict"], changes, count);
    for (size_t at = 0; at < names.size(); ++at) {
      if (checked.weights[at]) keeps[at] = has_non_finite(binding, at, first[at]);
    }
  });
}

int recexport_hosted_run(recexport_hosted_call* call) {
  for (size_t at = 0; at < call->watch_count; ++at) {
    if (*call->watches[at].slot != call->watches[at].address) return kHostedMoved;
  }
  return guarded("the file", [&] {
    auto* inputs = reinterpret_cast<recexport_input*>(call + 1);
    auto* outputs = reinterpret_cast<recexport_tensor*>(inputs + call->input_count);
    model_of(call->model)
        .run(call->function, inputs, call->input_count, outputs, call->output_count, team_of(*call),
             {call->seconds, call->timer_count});
  });
}
