"""The portable kernels, in Triton. `..configs` and each planner make the `config` that they are compiled for."""
