"""The work around a site that its kernels take in."""
