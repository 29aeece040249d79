"""`precision="auto"`: a type for each linear layer, within an error budget.

| Module | Does |
| --- | --- |
| `layers` | Names a graph's layers, and watches their inputs on the calibration batches |
| `jumps` | Finds the layers before a gate's top-k or a like choice, which stay in fp32 |
| `costs` | Estimates what a layer costs in each type on this CPU |
| `search` | Chooses the types, by the errors that the engine itself gives |
| `choice` | Holds the result, and writes it into a plan |
"""
