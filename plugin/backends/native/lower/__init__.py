"""The lower stage: each node of a schedule becomes steps on tiles of rows, or calls on whole tensors."""
