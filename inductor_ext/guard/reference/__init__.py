"""A site's original operations, run in full or for a sample of rows."""
