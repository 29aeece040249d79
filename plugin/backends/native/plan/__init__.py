"""The records of a plan, which is a program as data.

A plan is JSON, beside a record of small constants called `literals`. Its parts refer to each other by number.

| Field | Holds |
| --- | --- |
| `version` | Now 4. The library also runs 3. For any but its own, `load` plans again from the graph |
| `weights` | Names, types and shapes. `fixed_at` is the SHA-256 of one whose values are written into the plan |
| `constants` | Parts of weights or literals, and what the library derives from weights |
| `tables` | Each table's format, shape, shards and pruning |
| `functions` | Lists of `calls` on numbered values; one function if the program is wholly native |
| `merge`, or `alone` | How requests are joined and results cut apart, or why they cannot be |
| `in_torch`, `residual` | Why torch is needed, if it is, and the graph that it runs |

A call, in `calls.py`, is an operator on whole tensors, a check, a branch, a loop, or a region. A region runs the steps
of `steps.py` over tiles of rows.
"""
