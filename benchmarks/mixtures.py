"""Serving-size rankers that have weights for each token or each expert."""

import torch
from rankers import DENSE, Ranker, layers, tables
from torch import Tensor, nn
from torch.nn import functional as F
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

ROWS, FIELDS, DIM = 200_000, 32, 16


class FieldRanker(nn.Module):
    """Each sample has one id for each field, all hashed into one table."""

    def __init__(self) -> None:
        super().__init__()
        self.rows = EmbeddingCollection(tables(EmbeddingConfig, {"fields": DIM}, ROWS))

    def forward(self, dense: Tensor, kjt: KeyedJaggedTensor) -> Tensor:
        fields = self.rows(kjt)["fields"].values().view(dense.shape[0], FIELDS * DIM)
        return self.score(torch.cat([fields, dense], dim=1))


class TokenLinear(nn.Module):
    def __init__(self, tokens: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(tokens, inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.randn(tokens, outputs) / 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.einsum("bti,tio->bto", tokens, self.weight) + self.bias


class MixerBlock(nn.Module):
    """The tokens trade slices, and each then goes through a network of its own, as in RankMixer."""

    def __init__(self, tokens: int, dim: int) -> None:
        super().__init__()
        self.up, self.down = TokenLinear(tokens, dim, 2 * dim), TokenLinear(tokens, 2 * dim, dim)
        self.after_mixing, self.after_network = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, tokens: Tensor) -> Tensor:
        mixed = tokens.unflatten(2, (tokens.shape[1], -1)).transpose(1, 2).flatten(2)
        tokens = self.after_mixing(tokens + mixed)
        return self.after_network(tokens + self.down(F.gelu(self.up(tokens))))


class TokenMixer(FieldRanker):
    def __init__(self, tokens: int, dim: int) -> None:
        super().__init__()
        self.tokens, self.tokenize = tokens, nn.Linear(FIELDS * DIM + DENSE, tokens * dim)
        self.stack, self.top = nn.Sequential(MixerBlock(tokens, dim), MixerBlock(tokens, dim)), layers(dim, 64)

    def score(self, features: Tensor) -> Tensor:
        return self.top(self.stack(self.tokenize(features).unflatten(1, (self.tokens, -1))).mean(dim=1))


class Experts(FieldRanker):
    """Every expert is computed, and a gate weights its best few."""

    def __init__(self, experts: int, chosen: int, dim: int) -> None:
        super().__init__()
        self.chosen, self.bottom, self.gate = chosen, nn.Linear(FIELDS * DIM + DENSE, dim), nn.Linear(dim, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim)) for _ in range(experts)
        )
        self.top = layers(dim, 64)

    def score(self, features: Tensor) -> Tensor:
        hidden = self.bottom(features).relu()
        logits = self.gate(hidden)
        best, indices = logits.topk(self.chosen, dim=1)
        weights = torch.zeros_like(logits).scatter(1, indices, best.softmax(dim=1))
        answers = torch.stack([expert(hidden) for expert in self.experts], dim=1)
        return self.top((weights.unsqueeze(2) * answers).sum(dim=1))


MIXTURES = {
    name: Ranker(
        make, ROWS, {"fields": (FIELDS, FIELDS)}, batches=(1, 32, 256), plain_export=True, is_gated=name == "experts"
    )
    for name, make in {"token_mixer": lambda: TokenMixer(16, 128), "experts": lambda: Experts(16, 2, 256)}.items()
}
