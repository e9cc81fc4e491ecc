"""Reading and scoring with a trained model."""
