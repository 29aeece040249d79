"""Why a model cannot be exported, in terms of its own code."""
