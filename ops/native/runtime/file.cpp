// From a .pt2 to a model. docs/reference.md has the layout.
#include <fcntl.h>

#include "model.h"

namespace recexport {
namespace {

const std::string kManifest = "extra/recexport_manifest.json", kSchema = "extra/recexport.json";
const std::string kPlan = "recexport/native/plan.json", kLiterals = "recexport/native/literals";

// A tool that has zipped the file again may have left a record unaligned, which costs a copy.
Stored mapped(const std::shared_ptr<Archive>& archive, const Record& record, Tensor like) {
  if (record.size != bytes_of(like)) damaged(record.name, " has ", record.size, " bytes for ", type_text(like));
  like.data = record.data;
  return reinterpret_cast<std::uintptr_t>(record.data) % 8 ? copy_of(like, like.dtype) : Stored{like, archive};
}

void refuse_without_plan(const Archive& archive, const Fields& manifest) {
  const int64_t version = manifest["format_version"].number(1);
  if (version > kFormatVersion) {
    unsupported("has format version ", version, ", from a newer recexport; this one reads up to ", kFormatVersion);
  }
  if (!manifest.has("compiled")) unsupported("is not compiled, so all its steps run in torch: save program.compile()");
  if (version < 2) unsupported("has format version 1, which holds no plan: open it with recexport.load, and save that");
  if (!archive.has(kPlan)) {
    unsupported("has steps for Inductor or TensorRT, which run in torch: open it with recexport.load");
  }
}

}  // namespace

std::unique_ptr<Model> open_file(const char* path, bool verifies_tables) {
  const auto file = std::make_shared<Archive>(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  const Archive& archive = *file;
  if (!archive.has(kManifest)) foreign();
  const Fields manifest = Fields::parse(archive.record(kManifest).verified(), "manifest");
  refuse_without_plan(archive, manifest);

  const Fields plan = parse_plan(archive.record(kPlan).verified());
  if (plan.has("in_torch")) {
    unsupported("has steps that run in torch, so only recexport.load opens it: ", plan["in_torch"].word());
  }
  std::string schema(archive.record(kSchema).verified());
  if (schema.empty()) damaged("its schema is empty");
  const Record record = archive.record(kLiterals);
  // A copy, since steps check their literals only once.
  Stored literals = copy_of({record.data, RECEXPORT_UINT8, 1, {int64_t(record.verified().size())}}, RECEXPORT_UINT8);

  std::vector<Stored> weights;
  std::vector<Record> to_verify;
  const Fields records = manifest["weights"];
  for (const Fields& weight : plan["weights"].list()) {
    const Record own = archive.record(records[weight["name"].word()].word());
    if (verifies_tables || !weight["is_table"].flag()) to_verify.push_back(own);
    weights.push_back(mapped(file, own, tensor_from(weight)));
  }
  archive.verify(to_verify);
  return std::make_unique<Model>(plan, std::move(schema), std::move(literals), std::move(weights), Files{file});
}

}  // namespace recexport
