"""The encoder-decoders of `transformers`, such as TrOCR, TexTeller and Donut."""
