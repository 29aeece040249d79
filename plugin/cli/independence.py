"""Whether it is proven that rows may share a call. The proof is the one by which a server merges requests."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

import recexport
from recexport.batch.fixed import Fields
from recexport.files.records import PLAN, json_record


def _verdict_in(plan: Fields) -> Fields:
    """A plan's `merge` or `alone`, if it has either."""
    return {name: found for name, found in plan.get("independence", plan).items() if name in ("merge", "alone")}


def _new_verdict(program: Any) -> Fields:
    """The verdict of a plan for the program's graph. The plan is not run."""
    # These import torch, which a native file does without.
    from recexport.backends.base import Job, Settings, backend_named
    from recexport.backends.devices import CPU, on_device

    try:
        job = Job(graph := on_device(program._graph, CPU), program._schema, Settings(), reads_requests=True)
        records = backend_named("native").compile(job).records(graph.weights)
        return _verdict_in(json.loads(records[PLAN.removeprefix("recexport/")]))
    except Exception:  # a program that cannot be planned still runs
        return {}


class Independence:
    """`doubt` is None if each row gets the answer that it would get alone, in any call that `admits` takes."""

    def __init__(self, path: str, model: Any) -> None:
        verdict = _verdict_in(json_record(path, PLAN))
        if not verdict and not isinstance(model, recexport.Predictor):
            verdict = _new_verdict(model)
        self._merge: Fields = verdict.get("merge", {})
        self.doubt: str | None = None if self._merge else verdict.get("alone", "its graph has no proof")
        if self._merge and (port := self._joined_otherwise(model.schema["inputs"])):
            self.doubt = f"{port['name']} does not have one entry for each sample"

    def _joined_otherwise(self, ports: Sequence[Fields]) -> Fields | None:
        """A plain tensor that the proof joins in another way than a column joins its rows."""
        in_bags = {number for bags in self._merge["bags"] for role, number in bags.items() if role != "keys"}
        for number, (port, join) in enumerate(zip(ports, self._merge["inputs"])):
            if port["role"] == "tensor" and (number in in_bags or join != {"dim": 0}):
                return port
        return None

    def admits(self, flat: Sequence[np.ndarray]) -> bool:
        """Whether each row has the numbers of ids that the proof assumes. A call checks only their sums."""
        containers = self._merge["bags"]
        lengths = [flat[bags["lengths"]].reshape(bags["keys"], -1) for bags in containers]

        def wanted(condition: Fields) -> np.ndarray | int:
            if "other_key" in condition:
                return lengths[condition["bags"]][condition["other_key"]]
            for bags, own in zip(containers, lengths):
                if condition.get("input", -1) in (bags["values"], bags.get("weights")):
                    return own.sum(0)
            return 1

        conditions = [*self._merge["single_keys"], *self._merge["equal_counts"]]
        return all((lengths[each["bags"]][each["key"]] == wanted(each)).all() for each in conditions)
