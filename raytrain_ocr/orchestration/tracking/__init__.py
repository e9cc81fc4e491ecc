"""The journal of a run, and the MLflow records that are made from it."""
