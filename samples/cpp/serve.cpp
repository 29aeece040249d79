// Score two samples with the package that make_package.py writes. It needs libtorch, and no Python.
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: serve PACKAGE\n";
    return 2;
  }
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  std::cout << "schema: " << model.get_metadata().at("recexport.json") << "\n";

  // user: [1, 2] and [3]; item: [] and [4]. Ids go key by key, and lengths are [keys, batch].
  at::Tensor dense = at::ones({2, 4});
  at::Tensor ids = at::tensor({1, 2, 3, 4}, at::kLong);
  at::Tensor lengths = at::tensor({2, 1, 0, 1}, at::kLong).view({2, 2});

  try {
    model.run({dense, ids.add(1000), lengths});
  } catch (const std::exception& error) {
    std::cout << "refused: " << error.what() << "\n";
  }

  at::Tensor scores = model.run({dense, ids, lengths})[0];
  std::cout << "scores: " << scores[0].item<float>() << " " << scores[1].item<float>() << "\n";
}
