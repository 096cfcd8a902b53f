"""`inductor-ext bench`: a script's step and each of its sites, beside stock Inductor."""
