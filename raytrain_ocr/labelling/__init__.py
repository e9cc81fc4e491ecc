"""Labels images with a model, finds wrong labels, and writes the page for reviewing both."""
