"""The data pipeline, from label files to batches.

1. `sources` turns a place into samples, with the readers in `formats`. `memory` does so for rows in
   memory, and `synth` renders synthetic lines.
2. `storage` checks every image once, and packs the samples into the files that `shards` defines.
3. `splits.pack_splits` does that for all sources of a config. `hold_out` chooses the validation
   rows, `layout` finds the text's direction, and `vocabulary` its tokens.
4. `audit` encodes the labels, and finds the samples that a model cannot train on.
5. `loading` builds the batches. Start at `loading.loader.Loader.batch`.
"""
