"""Plugins: modules of the user that add models, augmentations and label formats.

`registry` holds what they add, `importing` finds them, and `shipping` takes them to other
processes. Only a name that the user gives is imported, and never one from a stored file.
"""
