"""What each operator does to each dimension. `table` has a row for each, and `equations` the notation of the rows.

Every analysis that follows a dimension through a graph asks `table.rule_of`, and knows no operator itself:

| Analysis | Asks |
| --- | --- |
| `ir/rows.py`, for regions, `expand_late` and the proof for merging | Where an operand's samples are in the result |
| `ir/loops.py`, for attention and for skipping padding | Where a result's samples and positions are in an operand |
| `passes/sequences/padding/moves.py` | Whether a call only copies whole rows |
"""
