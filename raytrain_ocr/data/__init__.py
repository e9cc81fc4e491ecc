"""The data pipeline, from label files to batches.

1. `formats` reads a source as samples, and `synth` renders synthetic ones.
2. `storage` checks every image once and packs the samples into Arrow shards. `splits.pack_data`
does this for all sources of a config.
3. `audit` encodes the labels and finds the samples that a model cannot train on.
4. `loading` builds the batches. Start at `loading.loader.Loader.batch`.
"""
