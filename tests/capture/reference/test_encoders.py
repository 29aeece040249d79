"""The warning that a result reads the padded positions of an nn.TransformerEncoder."""

import warnings

import pytest
import torch
from batches import KEYS, kjt_of
from models import DIM, Apply, sequence_collection
from torch import nn

import recexport

LENGTH = 6
READS = {
    "max": lambda x, padding, lengths: x.max(1).values,
    "mean": lambda x, padding, lengths: x.mean(1),
    "last position": lambda x, padding, lengths: x[:, -1],
}
DOES_NOT = {
    "masked mean": lambda x, padding, lengths: (x * ~padding[..., None]).sum(1) / lengths[:, None].clamp(min=1),
    "first token": lambda x, padding, lengths: x[:, 0],
    "last token": lambda x, padding, lengths: x[torch.arange(x.shape[0]), (lengths - 1).clamp(min=0)],
    "attention": lambda x, padding, lengths: ((x.sum(2) - 1e4 * padding).softmax(1)[..., None] * x).sum(1),
}


def by_mask(self, lengths, padding):
    return self.table(padding.long()), padding, lengths


def by_ids(self, _, ids):
    return self.table(ids), ids == 9, (ids != 9).sum(1)


def by_lengths(self, lengths, x):
    return x, torch.arange(LENGTH) >= lengths[:, None], lengths


def by_bags(self, _, kjt):
    history = self.sparse(kjt)["item"]
    return history.to_padded_dense(LENGTH), torch.arange(LENGTH) >= history.lengths()[:, None], history.lengths()


def example_for(given, lengths):
    padding = torch.arange(LENGTH) >= torch.tensor(lengths)[:, None]
    return torch.tensor(lengths), {
        by_mask: padding,
        by_ids: torch.randint(2, 9, padding.shape).masked_fill(padding, 9),
        by_lengths: torch.randn(*padding.shape, DIM),
        by_bags: kjt_of({key: [list(range(length)) for length in lengths] for key in KEYS}),
    }[given]


def warns(given, read, lengths, mask=None, **keywords):
    def forward(self, first, second):
        x, padding, counts = given(self, first, second)
        return read(self.encoder(x, mask, padding), padding, counts)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, 2, 8, batch_first=True), 1, **keywords)
    model = Apply(forward, encoder=encoder, table=nn.Embedding(10, DIM, padding_idx=9), sparse=sequence_collection())
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        recexport.export(model.eval(), example_for(given, lengths))
    return any("padded positions of encoder" in str(warning.message) for warning in said)


def test_with_padding_in_the_example():
    assert warns(by_mask, READS["max"], [6, 2, 4])
    assert not warns(by_mask, DOES_NOT["first token"], [6, 0, 4])


def test_without_padding_in_the_example():
    assert warns(by_bags, READS["mean"], [6, 6, 6])
    assert not warns(by_ids, DOES_NOT["last token"], [6, 6, 6])


@pytest.mark.exhaustive
@pytest.mark.parametrize("given", [by_mask, by_ids, by_lengths, by_bags])
@pytest.mark.parametrize("read", ["last position", "masked mean", "last token", "attention"])
def test_however_the_padding_is_given(given, read):
    assert warns(given, (READS | DOES_NOT)[read], [6, 6, 6]) == (read in READS)


@pytest.mark.exhaustive
def test_not_where_eager_computes_them_too():
    assert not warns(by_mask, READS["max"], [6, 2, 4], enable_nested_tensor=False)
    assert not warns(by_mask, READS["max"], [6, 2, 4], mask=torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))
