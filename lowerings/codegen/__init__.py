"""From expressions to source, and from source to binaries."""
