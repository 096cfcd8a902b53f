"""What compiles the sides of a case in parallel, and then measures each alone."""
