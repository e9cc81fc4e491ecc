"""A plugin's network that turns images into frames, under a classifier and the CTC loss."""
