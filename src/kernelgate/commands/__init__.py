"""One module a command, with `add_arguments(parser)` and `run(arguments)`. `cli` lists them.

Their imports of anything slow wait until `run`, so that `--help` answers at once.
"""
