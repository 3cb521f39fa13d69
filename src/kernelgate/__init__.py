"""Guards GPU kernels against wrong results and slowdowns."""
