"""The families of models, each in its folder, and the parts that they share."""
