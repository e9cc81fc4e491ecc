"""One loop and one step, for every model and precision. Needs neither Ray nor MLflow."""
