"""Which blocks of a mask are empty, partial or full."""
