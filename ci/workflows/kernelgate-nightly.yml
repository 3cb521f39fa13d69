# Everything, with new inputs each night, against the stored baseline.
name: kernelgate nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nightly:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Correctness
        run: python3 ci/bootstrap.py -s correctness -- --nightly --seed "$GITHUB_RUN_NUMBER"
      - name: Explore
        if: ${{ !cancelled() }}
        run: python3 ci/bootstrap.py -s explore -- --budget 120 --seed "$GITHUB_RUN_NUMBER"
      - name: Speed and memory
        if: ${{ !cancelled() }}
        run: python3 ci/bootstrap.py -s perf -- --nightly --require-baseline
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('.kernelgate/*/summary.md') != '' }}
        run: cat .kernelgate/*/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: kernelgate-nightly
          path: .kernelgate
          include-hidden-files: true
