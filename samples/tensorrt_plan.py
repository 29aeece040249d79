"""Print where a DLRM is cut, and write the TensorRT plan of its dense half. It needs the `tensorrt` extra, and no GPU.

python samples/tensorrt_plan.py [dlrm.plan]
"""

import sys
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import recexport
from recexport.testing import snapshot


def main(path: Path) -> None:
    keys = ["user", "item", "tags"]
    tables = [EmbeddingBagConfig(10_000, 16, name=f"{key}_table", feature_names=[key]) for key in keys]
    model = DLRM(EmbeddingBagCollection(tables), 13, [64, 16], [64, 1]).eval()
    ids, lengths = torch.tensor([7, 8, 1, 2, 40, 41, 42]), torch.tensor([1, 1, 1, 1, 3, 0])
    program = recexport.export(model, (torch.randn(2, 13), KeyedJaggedTensor(keys, ids, lengths=lengths)))

    sparse, dense = program.split()
    print(f"The sparse half:\n{snapshot(sparse)}\n\nThe dense half:\n{snapshot(dense)}\n")

    (plan,) = program.tensorrt_plans(max_batch=1024, precision="fp16")
    path.write_bytes(plan)
    print(f"Wrote {path}: {len(plan):,} bytes, with the inputs {', '.join(dense.graph_signature.user_inputs)}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "dlrm.plan"))
