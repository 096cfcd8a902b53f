"""Readers: what uses a site's scores or weights beside their product with the values, and the sites that serve it."""
