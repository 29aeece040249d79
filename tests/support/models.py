"""Small models as TorchRec users write them. Each takes (dense, kjt)."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from batches import KEYS, ROWS, WIDTH, Requests, assert_same
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, PoolingType
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN

import recexport

DIM = 8
MIXED = {"user_table": torch.int8, "item_table": torch.quint4x2, "tags_table": torch.float16}


def table_configs(kind=EmbeddingBagConfig, keys=KEYS, dim=DIM, rows=ROWS, **fields):
    return [kind(rows, dim, name=f"{key}_table", feature_names=[key], **fields) for key in keys]


def bag_collection(weighted=False, **fields):
    return EmbeddingBagCollection(table_configs(**fields), is_weighted=weighted)


def sequence_collection(**fields):
    return EmbeddingCollection(table_configs(EmbeddingConfig, **fields))


class Apply(nn.Module):
    """`function(self, dense, kjt)` as a model, with the keywords as its submodules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, dense, kjt):
        return self.function(self, dense, kjt)


def pooled(collection):
    return Apply(lambda self, dense, kjt: self.sparse(kjt).values(), sparse=collection)


def randomized(model):
    """With default initialisation a small ReLU network can be constant, which would hide errors."""
    for weight in model.parameters():
        if weight.is_floating_point():
            nn.init.normal_(weight, 0.03, 0.3)
    return model.eval()


def quantized(model, per_table=None):
    return quantize_inference_model(randomized(model), per_table_weight_dtype=per_table)


def dlrm():
    return DLRM(bag_collection(), WIDTH, [12, DIM], [20, 1])


class TargetAttention(nn.Module):
    def __init__(self, length=5):
        super().__init__()
        self.length, self.sparse = length, sequence_collection()
        self.query, self.head = nn.Linear(WIDTH, DIM), nn.Linear(DIM, 1)
        self.score = nn.Sequential(nn.Linear(4 * DIM, 10), nn.ReLU(), nn.Linear(10, 1))

    def forward(self, dense, kjt):
        history = self.sparse(kjt)["item"]
        keys = history.to_padded_dense(self.length)
        query = self.query(dense)[:, None].expand_as(keys)
        scores = self.score(torch.cat([query, keys, query - keys, query * keys], -1))
        padding = torch.arange(keys.shape[1]) >= history.lengths()[:, None]
        return self.head((scores.masked_fill(padding[..., None], -1e9).softmax(1) * keys).sum(1))


class Transformer(nn.Module):
    def __init__(self, length=6):
        super().__init__()
        self.length, self.sparse = length, sequence_collection()
        self.encoder = nn.TransformerEncoderLayer(DIM, 2, 16, activation="gelu", batch_first=True)

    def forward(self, dense, kjt):
        history = self.sparse(kjt)["item"]
        padding = torch.arange(self.length) >= history.lengths().clamp(min=1)[:, None]
        return self.encoder(history.to_padded_dense(self.length), src_key_padding_mask=padding)[:, 0]


@dataclass(frozen=True)
class Case:
    make: Callable[[], nn.Module]
    requests: Requests = field(default_factory=Requests)
    options: dict = field(default_factory=dict)  # of recexport.export
    expand: bool = False  # eager misreads a variable batch here, so it gets the expanded one

    def build(self):
        torch.manual_seed(0)
        return randomized(self.make())

    def export(self, model):
        return recexport.export(model, self.requests.example(), **self.options)

    def check(self, run, model, **tolerance):
        """`run(dense, kjt)` agrees with `model` on every edge batch."""
        with torch.no_grad():
            for given, plain in zip(self.requests.edges(), self.requests.edges(self.expand)):
                assert_same(run(*given), model(*plain), **tolerance)


VBE = Requests(vbe=True)
MODELS = {
    "dlrm": Case(dlrm),
    "quantized_dlrm": Case(lambda: quantized(dlrm(), MIXED)),
    "dcn": Case(lambda: DLRM_DCN(bag_collection(pooling=PoolingType.MEAN), WIDTH, [12, DIM], [20, 1], 2, 4)),
    "deepfm": Case(lambda: SimpleDeepFMNN(WIDTH, bag_collection(), 12, 4), Requests(dtype=torch.int32)),
    "target_attention": Case(TargetAttention),
    "transformer": Case(Transformer),
    "vbe_dlrm": Case(dlrm, VBE),
    "vbe_attention": Case(lambda: quantized(TargetAttention()), VBE, {"expand_sequences": True}, expand=True),
}


def _beyond_regions(self, dense, kjt):
    history = self.sparse(kjt)["item"]
    states, _ = self.gru(history.to_padded_dense(4))
    last = states[torch.arange(dense.shape[0]), history.lengths().clamp(1, 4) - 1]
    ranks = torch.cat([last, dense], 1).topk(3).indices
    return self.table(ranks * 7 % ROWS).cumsum(0), ranks.sum(0) // dense.shape[0]


def _on_tokens(self, dense, kjt):
    history, places = self.sparse(kjt)["item"], torch.arange(9)
    x, keep = (
        history.to_padded_dense(9) + self.table(places * history.lengths()[:, None] % ROWS),
        places < history.lengths()[:, None],
    )
    scores = (
        x @ x.transpose(1, 2)
        + self.table.weight[:, 0][(places[:, None] * history.lengths()[:, None, None] - places) % ROWS]
    )
    x = self.norm(scores.masked_fill(~keep[:, None] | (places[:, None] < places), -1e9).softmax(2) @ x)
    return self.items(x[:, 4]).topk(2).values, self.table(dense[:, 1:3].abs().clamp(max=9).long()).topk(1, 2).values


def _of_varying_width(self, dense, kjt):
    history = self.sparse(kjt)["item"]
    x, lengths = history.to_padded_dense(history.lengths().max().item() + 1), history.lengths()
    pooled = (x.sum(2).softmax(1)[:, None] @ x)[:, 0].scatter_add(1, dense[:, :2].argsort(1), dense)
    owners = torch.repeat_interleave(lengths)
    rows = torch.ops.fbgemm.dense_to_jagged(x.cumsum(1), [history.offsets()])[0]
    chosen = torch.cond(lengths.sum() > 3, lambda x: x + 1, lambda x: x * 2, [pooled])
    return chosen, rows, torch.bucketize(owners, lengths.cumsum(0)), kjt["user"].values()


def _in_other_types(self, dense, kjt):
    wide, ids = dense.double(), kjt["item"].values()
    mixed = (wide @ wide.T).softmax(1).logcumsumexp(0).lgamma().half() * 3
    hashed = (ids.view(torch.uint64) * 0xFF51AFD7ED558CCD).sort().values.view(torch.uint8)
    pairs = torch.view_as_complex(wide[:, :4].view(-1, 2, 2)).T
    return (
        mixed.diagonal_scatter(dense[:, 0].half()),
        hashed,
        pairs,
        dense.to(torch.float8_e5m2).float(),
        ids @ ids ** (ids & 3),
    )


# Between them, these have each call and step that a plan can.
PLANS = MODELS | {
    "in_other_types": Case(lambda: Apply(_in_other_types)),
    "beyond_regions": Case(
        lambda: Apply(
            _beyond_regions,
            sparse=sequence_collection(),
            gru=nn.GRU(DIM, 3, batch_first=True),
            table=nn.Embedding(ROWS, 2),
        )
    ),
    "on_tokens": Case(
        lambda: Apply(
            _on_tokens,
            sparse=sequence_collection(),
            table=nn.Embedding(ROWS, DIM),
            norm=nn.LayerNorm(DIM),
            items=nn.Linear(DIM, 4100),
        )
    ),
    "of_varying_width": Case(lambda: Apply(_of_varying_width, sparse=sequence_collection())),
}


def each_way(program):
    return program, program.portable(), program.compile()


def check_each_way(case, **tolerance):
    """The exported, portable and compiled programs agree with eager. Returns the first."""
    model = case.build()
    program = case.export(model)
    for made in each_way(program):
        case.check(made, model, **tolerance)
    return program
