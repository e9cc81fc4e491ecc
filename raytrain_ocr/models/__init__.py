"""The families of models. Each folder with a `family.py` is one, and nothing else imports it."""
