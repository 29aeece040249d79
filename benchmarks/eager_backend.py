"""The peer of serving.py: the TorchRec model itself, on Triton's Python backend, as its users write that."""

from pathlib import Path

import torch
import triton_python_backend_utils as triton
from torchrec import KeyedJaggedTensor


class TritonPythonModel:
    def initialize(self, args):
        path = Path(args["model_repository"], "eager.pt")
        self.model, self.keys, self.names = torch.load(path, weights_only=False)
        torch.set_num_threads(1)

    @torch.inference_mode()
    def execute(self, requests):
        """Where the config lets Triton gather requests, they run as one batch."""
        dense, values, lengths = (
            [torch.from_dlpack(triton.get_input_tensor_by_name(each, name).to_dlpack())[0] for each in requests]
            for name in self.names
        )
        ids = torch.cat(values)
        if len(requests) > 1:  # key by key
            key_of_each = torch.repeat_interleave(torch.stack(lengths).sum(2).flatten()) % len(self.keys)
            ids = ids[key_of_each.argsort(stable=True)]
        kjt = KeyedJaggedTensor(self.keys, ids, lengths=torch.cat(lengths, 1).flatten())
        scores = self.model(torch.cat(dense), kjt)
        return [
            triton.InferenceResponse([triton.Tensor.from_dlpack("output", torch.to_dlpack(own[None].contiguous()))])
            for own in scores.split(list(map(len, dense)))
        ]
