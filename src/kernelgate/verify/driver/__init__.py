"""The part of `verify` that runs in the driver: it reads the files, and has the workers judge each candidate."""
