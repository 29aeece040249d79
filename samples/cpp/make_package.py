"""Write the package that serve.cpp loads, and print the scores that it should give."""

import sys

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.dlrm import DLRM

import recexport


def main(path: str) -> None:
    torch.manual_seed(0)
    keys = ["user", "item"]
    tables = EmbeddingBagCollection([EmbeddingBagConfig(100, 16, name=key, feature_names=[key]) for key in keys])
    model = DLRM(tables, 4, [16], [16, 1])
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model = quantize_inference_model(model.eval())

    dense = torch.ones(2, 4)
    kjt = KeyedJaggedTensor(keys, torch.tensor([1, 2, 3, 4]), lengths=torch.tensor([2, 1, 0, 1]))
    recexport.export(model, (dense, kjt)).portable().compile().save(path)
    print("scores:", *model(dense, kjt).flatten().tolist())


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "model.pt2")
