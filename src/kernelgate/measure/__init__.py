"""A case → samples and counts. One module a quantity; `measurement` joins them."""
