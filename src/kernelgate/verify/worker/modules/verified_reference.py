"""Becomes the reference that is being verified, whatever its file is called and wherever it lies."""

from kernelgate.verify.worker.loading import execute_file

execute_file("reference", globals())
