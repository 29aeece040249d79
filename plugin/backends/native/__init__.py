"""The native back end, which turns a graph into a plan for the C library.

| Stage | Does |
| --- | --- |
| `fuse/` | Rewrites the graph in terms of the operators that have kernels |
| `precision/` | Chooses each layer's type, for `precision="auto"` |
| `schedule/` | Gives each node a place: a constant, a region, a whole-tensor call, size arithmetic, or torch |
| `lower/` | Writes regions as steps on tiles of rows (`tiles/`), and the rest as whole-tensor calls (`tensors/`) |
| `plan/` | Holds the records of the format |

A stage imports only from those below it. `planner.py` runs them in order, and `merge/` proves requests independent.
"""
