"""A match as a site's spec, and the edit that puts its operator into Dynamo's graph."""
