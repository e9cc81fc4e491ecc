"""Ray: connecting, sharing out resources, and running workers."""
