"""Turns a dataset into training batches.

`loader.Loader.batch` builds a batch. `sampler` chooses its rows, `store` holds the images and the
encoded labels, `placing` and `canvas` decode and resize an image, `joining` joins single words,
and `augment` changes the finished batch on its device.
"""
