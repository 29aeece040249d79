"""Serving-size models of five common kinds, and requests for them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.dlrm import DLRM

DENSE, HISTORY = 13, 100
Request = tuple[Tensor, KeyedJaggedTensor]


def names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


def tables(kind: type, features: dict[str, int], rows: int) -> list:
    spread = {"weight_init_min": -0.2, "weight_init_max": 0.2}
    return [kind(rows, dim, name=f"{key}_table", feature_names=[key], **spread) for key, dim in features.items()]


def bags(features: dict[str, int], rows: int) -> EmbeddingBagCollection:
    return EmbeddingBagCollection(tables(EmbeddingBagConfig, features, rows))


def layers(inputs: int, *hidden: int) -> nn.Sequential:
    stack = nn.Sequential()
    for width in hidden:
        stack.extend([nn.Linear(inputs, width), nn.ReLU()])
        inputs = width
    return stack.append(nn.Linear(inputs, 1))


class ConcatRanker(nn.Module):
    def __init__(self, features: dict[str, int], rows: int, *hidden: int) -> None:
        super().__init__()
        self.bags, self.top = bags(features, rows), layers(DENSE + sum(features.values()), *hidden)

    def forward(self, dense: Tensor, kjt: KeyedJaggedTensor) -> Tensor:
        return self.top(torch.cat([self.bags(kjt).values(), dense], dim=1))


class HistoryRanker(nn.Module):
    """The candidate attends to the user's history, as in the Deep Interest Network."""

    def __init__(self, rows: int, dim: int) -> None:
        super().__init__()
        self.rows = EmbeddingCollection(tables(EmbeddingConfig, {"history": dim, "candidate": dim}, rows))
        self.relevance, self.top = layers(4 * dim, 48), layers(DENSE + 2 * dim, 256, 64)

    def forward(self, dense: Tensor, kjt: KeyedJaggedTensor) -> Tensor:
        found = self.rows(kjt)
        seen, candidate = found["history"].to_padded_dense(HISTORY), found["candidate"].values()
        asked = candidate.unsqueeze(1).expand(-1, HISTORY, -1)
        relevance = self.relevance(torch.cat([seen, asked, seen * asked, seen - asked], dim=2))
        real = torch.arange(HISTORY, device=dense.device) < found["history"].lengths().unsqueeze(1)
        weights = torch.where(real.unsqueeze(2), relevance, -1e9).softmax(dim=1)
        return self.top(torch.cat([(weights * seen).sum(dim=1), candidate, dense], dim=1))


@dataclass(frozen=True)
class Ranker:
    make: Callable[[], nn.Module]
    rows: int
    bag_sizes: dict[str, tuple[int, int]]  # the least and the most ids of each feature
    batches: tuple[int, ...] = (1, 32, 512)
    per_user: tuple[str, ...] = ()  # features that a variable batch holds once for each 128 candidates
    one_user: bool = False  # the KJT holds one sample, beside the dense features of a batch of candidates
    plain_export: bool = False  # stock export gets the model without TorchRec, whose operators ONNX lacks
    is_gated: bool = False  # rounding can tip its gate, and so change a few scores by any amount

    def request(self, batch: int) -> Request:
        users = max(2, batch // 128)
        counts = {key: users if key in self.per_user else 1 if self.one_user else batch for key in self.bag_sizes}
        lengths = torch.cat(
            [torch.randint(low, high + 1, (counts[key],)) for key, (low, high) in self.bag_sizes.items()]
        )
        variable = {}
        if self.per_user:
            inverse = torch.stack([torch.arange(batch) * count // batch for count in counts.values()])
            variable = {
                "stride_per_key_per_rank": [[count] for count in counts.values()],
                "inverse_indices": (list(counts), inverse),
            }
        ids = torch.randint(self.rows, (int(lengths.sum()),))
        return torch.randn(batch, DENSE), KeyedJaggedTensor(list(counts), ids, lengths=lengths, **variable)


def dlrm(dim: int, rows: int, bottom: list[int], top: list[int]) -> DLRM:
    return DLRM(bags(dict.fromkeys(FIELDS, dim), rows), DENSE, [*bottom, dim], [*top, 1]).eval()


def many_features(count: int, rows: int = 10_000, longest: int = 6) -> Ranker:
    dims = {key: 8 << index % 3 for index, key in enumerate(names("feature", count))}
    return Ranker(lambda: ConcatRanker(dims, rows, 128, 64), rows, dict.fromkeys(dims, (0, longest)))


FIELDS, USER, ITEM = names("field", 26), names("user", 40), names("item", 10)
RANKERS = {
    "dlrm": Ranker(lambda: dlrm(16, 200_000, [512, 256, 64], [512, 256]), 200_000, dict.fromkeys(FIELDS, (1, 1))),
    "dlrm_int8": Ranker(
        lambda: quantize_inference_model(dlrm(64, 100_000, [256], [256, 128])), 100_000, dict.fromkeys(FIELDS, (0, 16))
    ),
    "many_features": many_features(200),
    "history": Ranker(lambda: HistoryRanker(200_000, 64), 200_000, {"history": (0, HISTORY), "candidate": (1, 1)}),
    "candidates_vbe": Ranker(
        lambda: ConcatRanker(dict.fromkeys(USER + ITEM, 32), 50_000, 512, 128),
        50_000,
        dict.fromkeys(USER, (0, 20)) | dict.fromkeys(ITEM, (0, 2)),
        batches=(256, 1024),
        per_user=tuple(USER),
    ),
}
