"""What is compiled ahead of time: exported programs, AOTInductor's packages, and the functions of `aot_compile`."""
