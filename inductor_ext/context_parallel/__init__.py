"""Hand-written attention under torch's `context_parallel`."""
