"""The passes that do no work on padding. A token is a position of a sample whose value can reach a result.

| Module | Does |
| --- | --- |
| `prepare` | Writes padding, triangles and indexing by masks in one form each |
| `demands`, `moves` | Works back from the results to find each value's tokens |
| `unpad`, `split`, `sizes` | Rewrites those values as [tokens, ...] tensors, after attention or if widths vary |
| `skip` | In the others, keeps the padded shape, and has linear layers leave out the other rows |
"""
