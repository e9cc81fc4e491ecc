"""Experiment tracking. A run appends events to a journal, and a thread sends them to MLflow.

The journal is the source of truth, so training goes on while MLflow is down, and MLflow's database
can be rebuilt. An event passes through `recording`, `journal`, `delivery` and `mlflow_store`.
`tracker` owns the thread.
"""
