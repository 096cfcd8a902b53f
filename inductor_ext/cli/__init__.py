"""The `inductor-ext` command."""
