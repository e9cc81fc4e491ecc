"""Experiment tracking. A run appends events to a journal, and a thread sends them to MLflow.

The journal is the source of truth, so training goes on while MLflow is down, and MLflow's database
can be rebuilt. An event passes through `recording` and `journal`. Then the thread of `tracker`
hands it to `store`, the only part that imports MLflow.
"""
