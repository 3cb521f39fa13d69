"""Several Ray nodes on this machine: faults, speed-up and overhead."""
