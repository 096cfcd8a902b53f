"""Rewrites that leave one spelling of what can be written in several ways."""
