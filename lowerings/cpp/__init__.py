"""Plans as C++, which launches their binaries with neither Python nor Triton."""
