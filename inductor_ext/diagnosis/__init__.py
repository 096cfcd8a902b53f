"""What a graph alone does not say about its sites: their layers, the breaks around them, and when to warn."""
