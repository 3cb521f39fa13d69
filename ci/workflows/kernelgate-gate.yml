# The pull request's code runs here, with a read-only token and no secrets. kernelgate-comment.yml posts the result.
name: kernelgate gate

on: [pull_request, merge_group]

permissions:
  contents: read

concurrency:
  group: kernelgate-gate-${{ github.event.pull_request.number || github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    # A fork's code reaches the GPU runner only once a maintainer approves the environment "untrusted-gpu".
    environment: ${{ github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name != github.repository && 'untrusted-gpu' || 'gpu' }}
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # for the merge base
          persist-credentials: false
      - uses: actions/cache@v5
        with:
          path: |
            ~/.triton/cache
            ~/.cache/kernelgate
          key: kernelgate-compiled-${{ github.run_id }}
          restore-keys: kernelgate-compiled-
      - name: Gate
        env:
          BASE: ${{ github.event.merge_group.base_sha || format('origin/{0}', github.base_ref) }}
        run: python3 ci/bootstrap.py -s gate -- --base "$BASE"
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('.kernelgate/gate/summary.md') != '' }}
        run: cat .kernelgate/gate/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: kernelgate-gate
          path: .kernelgate/gate
          include-hidden-files: true
