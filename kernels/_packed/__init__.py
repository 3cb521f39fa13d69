"""Code that HSTU and prefill attention share, as both work on sequences packed end to end."""
