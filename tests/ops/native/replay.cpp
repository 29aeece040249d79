// replay FILE THREADS: answers the request on stdin, on stdout. It lets the tests run where Python cannot.
//
// Three callers share the model while its weights are replaced by themselves, which gives ThreadSanitizer work.
#include <future>
#include <iostream>
#include <iterator>

#include "wire.h"

namespace {

void replace_weights(recexport_model* model) {
  for (size_t at = 0; at < recexport_weight_count(model) && at < 2; ++at) {
    recexport_change change{recexport_weight_name(model, at), nullptr, {}, nullptr};
    bool fails = recexport_weight(model, change.weight, &change.values);
    std::vector<char> memory(bytes_in(change.values).value() + 1);
    change.values.data = memory.data();
    fails = fails || recexport_weight(model, change.weight, &change.values) || recexport_update(model, &change, 1);
    if (fails) throw std::runtime_error(recexport_last_error());
  }
}

}  // namespace

int main(int, char** arguments) {
  const Request request(std::string(std::istreambuf_iterator<char>(std::cin), {}));
  recexport_model* model;
  std::string answer;
  const int threads = std::stoi(arguments[2]);
  recexport_status status = recexport_open(arguments[1], RECEXPORT_VERIFY_TABLES, &model);
  if (!status) status = request.run(model, threads, answer);
  if (status) return std::cerr << recexport_last_error(), recexport_close(model), status;

  const auto answer_again = [&] {
    std::string again;
    return !request.run(model, threads, again) && again == answer;
  };
  auto first = std::async(std::launch::async, answer_again), second = std::async(std::launch::async, answer_again);
  replace_weights(model);
  if (!answer_again() || !first.get() || !second.get()) throw std::runtime_error("an answer has changed");
  recexport_close(model);
  std::cout << answer;
}
