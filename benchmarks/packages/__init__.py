"""Models that are deployed with AOTInductor."""
