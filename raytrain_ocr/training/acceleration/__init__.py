"""The fast paths of a training step: compiling, CUDA graphs and the micro-batch size."""
