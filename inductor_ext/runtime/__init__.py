"""What happens when a fused site is called: its ops, its views and its kernels under the guard."""
