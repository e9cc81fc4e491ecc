"""Turns the outputs of a network into text and confidence. Nothing here imports PyTorch."""
