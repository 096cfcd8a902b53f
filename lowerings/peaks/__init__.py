"""The largest logit and output of a forward call, which the guard watches between checks."""
