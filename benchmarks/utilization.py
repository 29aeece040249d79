"""How well a call uses a GPU: the time of its kernels, and the bytes that it must move beside the card's copy rate."""

import statistics
from typing import NamedTuple

import torch
from bench import latencies
from rankers import Request
from routes import Serve, fresh
from torch.autograd import DeviceType
from torchrec import KeyedJaggedTensor


class Kernel(NamedTuple):
    """One kernel's, or one kind of copy's, share of an average call."""

    microseconds: float
    launches: float
    name: str


def kernels_of(serve: Serve, requests: list[Request]) -> list[Kernel]:
    """The longest first. The profiler slows each later launch of the process, so time calls before this."""
    with torch.profiler.profile() as profile:
        for request in requests:
            serve(*fresh(*request))
        if requests[0][0].is_cuda:
            torch.cuda.synchronize()
    events = [each for each in profile.key_averages() if each.device_type == DeviceType.CUDA]
    return sorted(
        (
            Kernel(each.device_time_total / len(requests), each.count / len(requests), each.key)
            for each in events
            if not each.is_user_annotation
        ),
        reverse=True,
    )


def copy_rate(device: str) -> float:
    """Bytes a second that a large copy moves, counting those read and those written."""
    source = torch.rand(1 << (28 if device == "cuda" else 25), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / statistics.median(latencies(target.copy_, [(source,)], 0.2))


def bytes_read(requests: list[Request], row_bytes: int) -> float:
    """By an average request's lookups. A row counts once however often it is read, since a cache may hold it."""

    def distinct_rows(kjt: KeyedJaggedTensor) -> int:
        counts = kjt.lengths().view(len(kjt.keys()), -1).sum(1).tolist()
        return sum(len(ids.unique()) for ids in kjt.values().split(counts))

    sizes = (distinct_rows(kjt) * row_bytes + kjt.values().nbytes + kjt.lengths().nbytes for _, kjt in requests)
    return statistics.mean(sizes)
