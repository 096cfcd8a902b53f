"""Sends a site's running peaks to the host."""
