"""What AOTInductor puts into a package for each site."""
