"""Holds one run of a command (its options, cases, results and output files) and the stages that commands share."""
