"""DistributedDataParallel and FSDP, in a group of one process."""

import pytest
import torch
from batches import assert_same
from routes import Forward
from torch import distributed as dist
from torch import nn, randn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import recexport
import recexport.training


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).eval()


class Doubling(DistributedDataParallel):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(("kind", "is_nested"), [(DistributedDataParallel, False), (Doubling, True)])
def test_ddp_exports_and_waits_for_no_other_rank(kind, is_nested, monkeypatch):
    wrapper, x = kind(network()), randn(5, 3)
    model = Forward(lambda self, x: self.tower(x), tower=wrapper) if is_nested else wrapper
    with monkeypatch.context() as patch:
        patch.setattr(DistributedDataParallel, "_pre_forward", lambda *args: pytest.fail("it would synchronize"))
        program = recexport.export(model, (x,))
        assert recexport.verify(program, model, (x,))
    assert type(wrapper) is kind and program.schema["positional"] == ["args_0" if is_nested else "input"]
    wrapper.module[0].bias.data += 1
    program.update(weights=model.state_dict())
    assert_same(program(x), model(x))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("shard", [fully_shard, lambda m: FullyShardedDataParallel(m, device_id=torch.device("cpu"))])
def test_under_fsdp_the_error_says_what_to_do(shard):
    model, x = shard(network()), randn(5, 3)
    for export in (recexport.export, recexport.training.export):
        for part in (model, next(model.children()), nn.Sequential(model)):
            with pytest.raises(recexport.ExportError, match=r"(?s)FSDP.*checkpoint.*get_model_state_dict"):
                export(part, (x,))
    plain = network()
    plain.load_state_dict(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
    assert_same(recexport.export(plain, (x,))(x), model(x))
