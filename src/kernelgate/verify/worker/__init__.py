"""The part of `verify` that runs in a worker: it loads a problem and a candidate, and looks for shortcuts."""
