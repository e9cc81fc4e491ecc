"""The encoder-decoders of `transformers`, such as TrOCR."""
