// A plan with its weights: what a recexport_model is.
#pragma once

#include <mutex>

#include "archive.h"
#include "function.h"
#include "merge.h"

namespace recexport {

constexpr int64_t kFormatVersion = 2, kPlanVersion = 5;

// A plan's functions, with one set of weights packed.
struct Binding {
  std::vector<Stored> weights;
  std::vector<Function> functions;
  std::vector<std::shared_ptr<const Table>> tables;
  std::vector<std::optional<Constants::Place>> places;  // of each constant
  std::vector<bool> is_copied;                          // of each weight: whether a write to it needs a new binding

  Binding(const Fields& plan, std::vector<Stored> weights, const Stored& literals);
};

// Sums of seconds, to which a call adds. Python names them, in the same order, from the plan's labels.
struct Timers {
  double* seconds;
  std::size_t count;
};

// The files that weights are mapped from.
using Files = std::vector<std::shared_ptr<const Archive>>;

class Model {
 public:
  // `schema` may be empty. Then no function takes another spelling than its own.
  Model(Fields plan, std::string schema, Stored literals, std::vector<Stored> weights, Files files);

  void run(std::size_t function, const recexport_input* inputs, std::size_t input_count, Tensor* outputs,
           std::size_t output_count, Team team, Timers timers = {}) const;
  // Null unless the plan proves that samples are independent.
  const Merger* merger() const { return merger_ ? &*merger_ : nullptr; }
  // Checks one request for merging. What it rearranges lasts as long as the frame's memory.
  std::optional<Admitted> admit(std::size_t number, const recexport_input* inputs, Frame& frame) const;
  void update(const recexport_change* changes, std::size_t count);
  void read_weight(const char* name, Tensor& weight) const;

  const std::string schema_text;
  std::vector<std::string> weight_names, input_names, output_names;

 private:
  void require_files_unchanged() const;

  const Fields plan_;
  Stored literals_;
  const Files files_;
  const std::vector<Stored> first_weights_;  // as they were opened
  std::optional<Fields> state_dict_;         // the schema's
  std::optional<RequestReader> reader_;
  std::optional<Merger> merger_;
  std::vector<bool> is_fixed_;  // of each weight: whether the plan was written for its values
  std::unique_ptr<const Binding> binding_;
  mutable ReadWriteLock calls_;  // an update takes it only to put its finished work in place
  std::mutex updating_;
};

// Refuses one of a later version.
Fields parse_plan(std::string_view json);

std::unique_ptr<Model> open_file(const char* path, bool verifies_tables);

}  // namespace recexport
