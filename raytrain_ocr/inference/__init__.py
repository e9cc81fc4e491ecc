"""Takes images through a trained model, and writes the results as Parquet or XML."""
