"""The ViT encoder-decoder, for formulas."""
