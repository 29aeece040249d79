"""The weakest mask that a top-k counts."""

DROWNS_A_SCORE = -1e9
