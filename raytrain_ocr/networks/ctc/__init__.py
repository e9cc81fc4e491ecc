"""The CTC loss, and CTC decoding with a language model."""
