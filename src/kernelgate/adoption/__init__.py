"""Guards a library by its own tests. docs/architecture.md follows one test through this package.

The floor: every test runs with its own assertions. The depth: a few of the calls that tests make get every check.
`worker` runs and watches the project's code, and `driver` decides what to run and turns the calls into cases.
"""
