"""Batches with one wrong number, for a program that compute-sanitizer watches.

python bad_batches.py NAME FILE    prints, as JSON, which ones the file refuses. NAME is one of `cut_models`
"""

import json
import sys

import torch
from batches import ROWS, assert_same
from cut_models import CASES, LARGE
from devices import fetched

import recexport

PARTS = {
    "id": lambda kjt: kjt.values(),
    "length": lambda kjt: kjt.lengths(),
    "inverse index": lambda kjt: kjt.inverse_indices()[1],
}


def bad_batches(requests):
    for part, of in list(PARTS.items())[: 2 + requests.vbe]:
        limits = torch.iinfo(requests.dtype)
        for wrong in (-1, ROWS, 2**20, limits.max, limits.min):
            for share in (0, 0.5, 1):
                dense, kjt = requests.draw(9)
                numbers = of(kjt).view(-1)
                numbers[at := int(share * (len(numbers) - 1))] = wrong
                yield f"{part} {at} is {wrong}", (dense, kjt)


def refused(run, requests):
    """The names of the bad batches that `run` refuses. After each, it must still answer a good one."""
    good, names = requests.draw(9), []
    before = run(*good)
    for name, batch in bad_batches(requests):
        print(name, file=sys.stderr, flush=True)  # the sanitizer's reports then follow the batch that caused them
        try:
            run(*batch)
        except recexport.InputError:
            names.append(name)
        assert_same(run(*good), before)
    return names


if __name__ == "__main__":
    print(json.dumps(refused(fetched(recexport.load(sys.argv[2])), (CASES | LARGE)[sys.argv[1]].requests)))
