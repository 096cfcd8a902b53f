"""Exported programs: `fuse`, the operator that it puts in them, and AOTInductor's packages."""
