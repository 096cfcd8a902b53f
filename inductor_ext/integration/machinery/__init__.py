"""Has the rest of torch treat our operators as it treats its own attention."""
