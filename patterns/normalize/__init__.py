"""Rewrites that leave one spelling of a written-out softmax."""
