"""The records of a plan agree with the C++ that reads them."""

import re
from pathlib import Path

import pytest

from recexport.backends.native import steps
from recexport.ops import native

SOURCE = "".join(path.read_text() for path in Path(native.__file__).parent.glob("*/*.[hc]*") if path.suffix != ".pyc")
RECORDS = [record for record in vars(steps).values() if hasattr(record, "_fields")]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.__name__)
def test_fields_are_in_the_order_in_which_the_struct_reads_them(record):
    initializers = re.search(rf"\b{record.__name__}\(Text& text[^)]*\)\s*:([^{{]*)", SOURCE)[1]
    read = re.findall(r"(\w+)\((?:\w+\()?(?:text|function)\b", initializers)
    members = [{"in": "source"}.get(name, name) for name in read]
    assert list(record._fields) == members + ["steps"] * (record is steps.Plan)  # its body reads the steps
