"""Private parts of torch and Triton that have no other home. Each use has a contract test."""
