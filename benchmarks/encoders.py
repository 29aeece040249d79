"""Serving-size sequence and retrieval models, and all the models that the benchmark knows."""

import torch
from mixtures import MIXTURES
from rankers import DENSE, RANKERS, Ranker, bags, layers, names, tables
from torch import Tensor, nn
from torch.nn import functional as F
from torchrec import EmbeddingCollection, EmbeddingConfig, JaggedTensor, KeyedJaggedTensor

ROWS = 100_000


class HstuLayer(nn.Module):
    """A layer of Meta's generative recommenders, as its paper gives it. It pads only for its attention."""

    def __init__(self, dim: int, heads: int, longest: int) -> None:
        super().__init__()
        self.heads, self.longest = heads, longest
        self.spread, self.join = nn.Linear(dim, 4 * dim), nn.Linear(dim, dim)
        self.by_distance = nn.Parameter(torch.randn(2 * longest) / 10)

    def forward(self, tokens: Tensor, offsets: Tensor) -> Tensor:
        gate, rest = F.silu(self.spread(F.layer_norm(tokens, tokens.shape[1:]))).tensor_split([tokens.shape[1]], 1)
        padded = torch.ops.fbgemm.jagged_to_padded_dense(rest, [offsets], [self.longest])
        query, key, value = padded.unflatten(2, (3, self.heads, -1)).unbind(2)
        places = torch.arange(self.longest, device=tokens.device)
        distance = places[:, None] - places
        scores = torch.einsum("bihd,bjhd->bhij", query, key) + self.by_distance[distance + self.longest]
        weights = torch.where(distance >= 0, F.silu(scores) / self.longest, 0)
        mixed = torch.einsum("bhij,bjhd->bihd", weights, value).flatten(2)
        mixed = torch.ops.fbgemm.dense_to_jagged(mixed, [offsets], tokens.shape[0])[0]
        return tokens + self.join(gate * F.layer_norm(mixed, mixed.shape[1:]))


class HistoryEncoder(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.rows = EmbeddingCollection(tables(EmbeddingConfig, {"history": dim}, ROWS))
        self.top = layers(DENSE + dim, 128)

    def forward(self, dense: Tensor, kjt: KeyedJaggedTensor) -> Tensor:
        return self.top(torch.cat([self.encode(self.rows(kjt)["history"]), dense], dim=1))


class Hstu(HistoryEncoder):
    def __init__(self, dim: int, longest: int) -> None:
        super().__init__(dim)
        self.stack = nn.ModuleList(HstuLayer(dim, 2, longest) for _ in range(2))

    def encode(self, history: JaggedTensor) -> Tensor:
        tokens, offsets = history.values(), history.offsets()
        for layer in self.stack:
            tokens = layer(tokens, offsets)
        return tokens.index_select(0, offsets[1:] - 1)


class Transformer(HistoryEncoder):
    """Causal, and read at the last item, as SASRec is."""

    def __init__(self, dim: int, longest: int) -> None:
        super().__init__(dim)
        self.positions = nn.Parameter(torch.randn(longest, dim) / 10)
        self.stack = nn.ModuleList(
            nn.TransformerEncoderLayer(dim, 2, 2 * dim, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(longest))

    def encode(self, history: JaggedTensor) -> Tensor:
        states = history.to_padded_dense(self.positions.shape[0]) + self.positions
        for layer in self.stack:
            states = layer(states, self.future)
        return at_the_last(states, history.lengths())


class Gru(HistoryEncoder):
    def __init__(self, dim: int, longest: int) -> None:
        super().__init__(dim)
        self.longest, self.gru = longest, nn.GRU(dim, dim, batch_first=True)

    def encode(self, history: JaggedTensor) -> Tensor:
        return at_the_last(self.gru(history.to_padded_dense(self.longest))[0], history.lengths())


class OneUser(Transformer):
    """One history is repeated for each candidate, which is then its last token."""

    def __init__(self, dim: int, longest: int) -> None:
        super().__init__(dim, longest + 1)
        self.candidate = nn.Linear(DENSE, dim)

    def forward(self, dense: Tensor, kjt: KeyedJaggedTensor) -> Tensor:
        history = self.rows(kjt)["history"].values().expand(dense.shape[0], -1, -1)
        states = torch.cat([history, self.candidate(dense).unsqueeze(1)], dim=1)
        length = states.shape[1]
        states = states + self.positions[:length]
        for layer in self.stack:
            states = layer(states, self.future[:length, :length])
        return self.top(torch.cat([states[:, -1], dense], dim=1))


def at_the_last(states: Tensor, lengths: Tensor) -> Tensor:
    return states.take_along_dim((lengths - 1).view(-1, 1, 1), dim=1).squeeze(1)


class Retriever(nn.Module):
    """A user tower, and the scores of its 50 best items."""

    def __init__(self, features: dict[str, int], items: int, dim: int) -> None:
        super().__init__()
        self.bags, self.tower = bags(features, ROWS), nn.Linear(DENSE + sum(features.values()), dim)
        self.items = nn.Linear(dim, items)

    def forward(self, dense: Tensor, kjt: KeyedJaggedTensor) -> Tensor:
        return self.items(self.tower(torch.cat([self.bags(kjt).values(), dense], dim=1)).tanh()).topk(50).values


PROFILE = names("profile", 8)
MODELS = {
    **RANKERS,
    **MIXTURES,
    "hstu": Ranker(lambda: Hstu(64, 256), ROWS, {"history": (1, 256)}, batches=(1, 32), plain_export=True),
    "transformer": Ranker(
        lambda: Transformer(64, 100), ROWS, {"history": (1, 100)}, batches=(1, 32), plain_export=True
    ),
    "gru": Ranker(lambda: Gru(64, 50), ROWS, {"history": (1, 50)}, batches=(1, 256), plain_export=True),
    "one_user": Ranker(
        lambda: OneUser(64, 100), ROWS, {"history": (50, 100)}, batches=(16, 128), one_user=True, plain_export=True
    ),
    "retrieval": Ranker(
        lambda: Retriever(dict.fromkeys(PROFILE, 32), 250_000, 64),
        ROWS,
        dict.fromkeys(PROFILE, (0, 8)),
        batches=(1, 32),
    ),
}
