"""Packing sources into shards, and opening shards as a dataset."""
