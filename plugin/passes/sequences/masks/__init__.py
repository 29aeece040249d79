"""The analysis of masks, which attention fusion and both ways of skipping padding share.

| Module | Answers |
| --- | --- |
| `terms`, `pairs` | What a model does to a score, as a formula over samples, heads, keys and queries |
| `bounds` | Between which numbers such a formula lies |
| `logits` | Which of its masks leave a pair no weight |
| `reads` | Which operands a node reads only where a mask keeps them |
| `leaks` | In which samples a masked value may count all the same, as NaN times zero does |
"""
