"""What a run stores, and who may write it: checkpoints, identity, locks and caches."""
