"""The parts of a large job, each of which becomes one Parquet file."""
