"""Everything that reaches into Triton's interpreter."""
