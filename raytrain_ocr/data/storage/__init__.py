"""Packs sources into Arrow shards, and opens the shards as a dataset.

A pack is a folder with the shards of one source. `scan` checks the images, `shards` defines the
files, `packing` caches the packs, and `dataset` reads them.
"""
