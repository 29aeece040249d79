"""A plan, and its records in a saved file."""

import json
from dataclasses import dataclass

from torch import Tensor

from recexport.backends.native.plan.constants import digest
from recexport.backends.native.plan.residual import Residual
from recexport.backends.native.plan.views import Fields
from recexport.files.code import UnsavableCode
from recexport.ops.errors import ExportError

PLAN_VERSION = 5
_PLAN, _LITERALS = "native/plan.json", "native/literals"


def _dumps(fields: Fields) -> bytes:
    return json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()


@dataclass
class Plan:
    fields: Fields
    literals: bytes
    residual: Residual | None  # None for a whole program, which is the plan's one function

    @property
    def text(self) -> bytes:
        return _dumps(self.fields)

    @property
    def fixed_weights(self) -> dict[str, str]:
        """The digest of each weight whose values, or something computed from them, are written into the plan."""
        return {each["name"]: each["fixed_at"] for each in self.fields["weights"] if "fixed_at" in each}

    def suits(self, weights: dict[str, Tensor]) -> bool:
        return all(digest(weights[name]) == expected for name, expected in self.fixed_weights.items())

    def records(self) -> dict[str, bytes]:
        try:
            fields = self.fields if self.residual is None else self.fields | {"residual": self.residual.fields()}
        except UnsavableCode:  # `load` then plans again, from the graph
            fields = self.fields
        return {_PLAN: _dumps(fields), _LITERALS: self.literals}

    @staticmethod
    def from_records(records: dict[str, bytes]) -> "Plan | None":
        """None if the records hold no plan that this version can run, so that the graph must be planned again."""
        if _PLAN not in records:  # format version 1 holds machine code instead, which is never loaded
            return None
        try:
            fields = json.loads(records[_PLAN])
            # An older plan may have come from passes that were not sound.
            if fields["version"] != PLAN_VERSION or ("in_torch" in fields and "residual" not in fields):
                return None
            residual = Residual.from_fields(fields.pop("residual")) if "residual" in fields else None
            return Plan(fields, records[_LITERALS], residual)
        except (ValueError, LookupError, TypeError) as error:
            raise ExportError(f"the file's plan is damaged: {error!r}", hint="save or copy it again") from error
