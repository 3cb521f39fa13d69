# For .buildkite/pipeline.yml, on agents that have kernelgate installed. Their homes keep the compiled kernels.
steps:
  - label: kernelgate
    if: build.pull_request.id != null
    agents: {queue: gpu}
    timeout_in_minutes: 60
    artifact_paths: .kernelgate/gate/*
    # $$ leaves a variable to the shell.
    command: |
      trap 'buildkite-agent annotate --context kernelgate < .kernelgate/gate/summary.md' EXIT
      git fetch origin "$$BUILDKITE_PULL_REQUEST_BASE_BRANCH"
      kernelgate gate --base FETCH_HEAD
