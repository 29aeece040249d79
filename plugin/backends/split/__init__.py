"""The cut between a graph's sparse and dense sides."""
