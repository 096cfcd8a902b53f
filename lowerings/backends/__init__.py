"""One folder for each way to run attention."""
