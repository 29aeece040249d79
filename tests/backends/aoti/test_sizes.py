"""Sizes that come from the data, in a package that AOTInductor builds."""

import pytest
from batches import ROWS, Requests
from models import DIM, Case, pooled
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType


def shared_tables():
    tables = [
        EmbeddingBagConfig(ROWS, DIM, name="one", feature_names=["user", "item"]),
        EmbeddingBagConfig(ROWS, 4, name="two", feature_names=["item", "tags"], pooling=PoolingType.MEAN),
    ]
    return pooled(EmbeddingBagCollection(tables))


@pytest.mark.slow
def test_a_size_that_two_lookups_of_one_key_read():
    case = Case(shared_tables, Requests(keys=("tags", "unused", "user", "item"), vbe=True))
    case.check(case.export(model := case.build()).portable().compile(), model)
