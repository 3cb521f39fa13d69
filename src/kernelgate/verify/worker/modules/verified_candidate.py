"""Becomes the candidate that is being verified, whatever its file is called and wherever it lies."""

from kernelgate.verify.worker.loading import execute_file

execute_file("candidate", globals())
