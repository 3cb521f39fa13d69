"""Runs a project's tests and scripts in a worker process, and watches the calls that they make."""
