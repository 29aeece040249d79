"""Two-tower retrieval: each tower is a program. One indexes the catalogue, and the other searches the index.

The data is made up: each item has a topic, and a user clicks on items of one topic.
"""

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

import recexport
import recexport.training

ITEMS, TOPICS, DIM, TOP = 1000, 20, 16, 10


class Tower(nn.Module):
    def __init__(self, feature):
        super().__init__()
        table = EmbeddingBagConfig(ITEMS, DIM, f"{feature}_table", feature_names=[feature], pooling=PoolingType.MEAN)
        self.sparse, self.project = EmbeddingBagCollection([table]), nn.Linear(DIM, DIM, bias=False)

    def forward(self, features):
        return nn.functional.normalize(self.project(self.sparse(features).values()))


class Retriever(nn.Module):
    """The user tower and an exact search. The index is a buffer, so it is saved with the program."""

    def __init__(self, tower, index):
        super().__init__()
        self.tower = tower
        self.register_buffer("index", index)

    def forward(self, features):
        return (self.tower(features) @ self.index.T).topk(TOP).indices


def items_about(topics):
    return torch.randint(ITEMS // TOPICS, topics.shape) * TOPICS + topics


def clicks_on(topics):
    lengths = torch.randint(1, 9, topics.shape)
    return KeyedJaggedTensor(["clicks"], items_about(topics.repeat_interleave(lengths)), lengths=lengths)


def described(items):
    return KeyedJaggedTensor(["item"], items, lengths=torch.ones_like(items))


def main():
    torch.manual_seed(0)
    users, items = Tower("clicks"), Tower("item")
    optimizer = torch.optim.Adam([*users.parameters(), *items.parameters()], 0.02)
    for _ in range(150):
        topics = torch.randint(TOPICS, (256,))
        similarity = users(clicks_on(topics)) @ items(described(items_about(topics))).T
        optimizer.zero_grad()
        nn.functional.cross_entropy(10 * similarity, torch.arange(len(topics))).backward()
        optimizer.step()

    # An example of one row is enough, for a program that then takes the whole catalogue.
    index = recexport.export(items.eval(), (described(torch.tensor([0])),))(described(torch.arange(ITEMS)))
    retriever = Retriever(users, index).eval()
    retrieve = recexport.training.export(retriever, (clicks_on(torch.tensor([0])),), quantize=torch.int8).compile()

    topics = torch.randint(TOPICS, (200,))
    request = clicks_on(topics)
    found, expected = retrieve(request), retriever(request)
    print(f"A user of topic {topics[0]} gets the items {found[0].tolist()}")
    on_topic, kept = found % TOPICS == topics[:, None], (found[..., None] == expected[:, None]).any(2)
    print(f"Of the top {TOP}, on the user's topic: {on_topic.float().mean():.1%}")
    print(f"Of the top {TOP}, also in the float model's: {kept.float().mean():.1%}")


if __name__ == "__main__":
    main()
