"""What follows from a site's description alone, whatever its sizes."""
