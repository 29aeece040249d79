"""torch.export.export and torch.jit.trace, called by the user under `enabled`."""

import io

import pytest
import torch
from batches import KEYS, Requests, assert_same, kjt_of
from models import MODELS, bag_collection, pooled, randomized
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

import recexport

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def exported(model, example, strict):
    return torch.export.export(model, example, dynamic_shapes=recexport.dynamic_shapes(model, example), strict=strict)


@pytest.mark.parametrize(
    ("name", "strict"), [("quantized_dlrm", True), ("vbe_attention", True), ("transformer", True), ("vbe_dlrm", False)]
)
def test_export_lowers_to_torchs_own_operators(name, strict):
    case = MODELS[name]
    model = case.build()
    with recexport.enabled(**case.options), torch.no_grad():
        program = exported(model, case.requests.example(), strict).run_decompositions(recexport.decompositions())
        results = iter([program.module()(*batch) for batch in case.requests.edges()])
    assert not {"recexport", "fbgemm"} & {getattr(node.target, "namespace", None) for node in program.graph.nodes}
    case.check(lambda *_: next(results), model)


@pytest.mark.parametrize("strict", [True, False])
def test_a_failed_export_says_why_and_leaves_torchrec_as_it_was(strict):
    before, example = dict(vars(EmbeddingBagCollection)), Requests(keys=("user", "tags")).example()
    with pytest.raises(recexport.InputError, match="'item' is missing"), recexport.enabled():
        exported(pooled(bag_collection()), example, strict)
    assert dict(vars(EmbeddingBagCollection)) == before


class FromTensors(nn.Module):
    """Takes each key's lengths apart, so that a variable batch's strides are sizes."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, dense, values, lengths, inverse=None):
        variable = {}
        if inverse is not None:
            strides = [[own.size(0)] for own in lengths]
            variable = {"stride_per_key_per_rank": strides, "inverse_indices": (sorted(KEYS), inverse)}
        return self.model(dense, KeyedJaggedTensor(list(KEYS), values, lengths=torch.cat(lengths), **variable))


def tensors(dense, kjt):
    inverse = kjt.inverse_indices_or_none()
    return dense, kjt.values(), list(kjt.lengths().split(kjt.stride_per_key())), *(inverse or ())[1:]


@pytest.mark.parametrize("name", MODELS)
def test_a_trace_bakes_in_no_size(name):
    case, file = MODELS[name], io.BytesIO()
    model = case.build()
    with recexport.enabled(**case.options), torch.no_grad():
        torch.jit.save(torch.jit.trace(FromTensors(model), tensors(*case.requests.example())), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    case.check(lambda *batch: loaded(*tensors(*batch)), model)


def test_a_trace_refuses_or_skips_a_bad_id():
    model, dense = randomized(pooled(bag_collection())), torch.ones(1, 1)
    good, bad = (kjt_of({"user": [[1]], "item": [ids], "tags": [[]]}) for ids in ([2], [2, 99]))
    with recexport.enabled(on_bad_id="skip"):
        skipping = torch.jit.trace(FromTensors(model), tensors(dense, good))
    with recexport.enabled():
        refusing = torch.jit.trace(FromTensors(model), tensors(dense, good))
    assert_same(skipping(*tensors(dense, bad)), model(dense, good))
    with pytest.raises(RuntimeError, match="'item': id 99 at position 1"):
        refusing(*tensors(dense, bad))
