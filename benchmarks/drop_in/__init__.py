"""Working jobs in which only the backend's name is changed."""
