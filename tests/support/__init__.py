"""Helpers that the tests share.

- `projects`: throwaway projects, in which the real command is run. `SampleProject` runs real Triton kernels.
- `fake_device`: `FakeDeviceProject`, whose kernels state their own cost, so that a gate takes under a second.
- `stories`: a change to such a project, with the verdict and the reason that the gate must give.
- `commands`: the command's environment, and what a finished command left behind.
- `forked`: a quick start for commands. `browsing`: pages in Chromium. `paths`: the folders that tests read.
"""
