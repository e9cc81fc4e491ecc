"""What the families share: the interfaces of a network, layers, CTC, and opening a model."""
