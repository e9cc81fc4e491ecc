"""The command `runs`: lists the runs of a storage, removes one, or frees what none needs.

Nothing here imports Ray or PyTorch, and `listing` does not import MLflow either.
"""
