# Gates pull requests without a GPU. Set the repository variable KERNELGATE_SOURCE to what pip installs it from.
name: kernelgate

on:
  pull_request:
  merge_group:
  push: # only the default branch can save a cache that every pull request restores
    branches: [main, master]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      PROJECT: "."
      CACHES: |
        ~/.triton/cache
        ~/.cache/kernelgate
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # for the merge base
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        env:
          SOURCE: ${{ vars.KERNELGATE_SOURCE }}
        run: pip install "${SOURCE:?set the repository variable KERNELGATE_SOURCE}" # and what your kernels need
      - uses: actions/cache/restore@v5
        with:
          path: ${{ env.CACHES }}
          key: kernelgate-compiled-${{ github.run_id }}
          restore-keys: kernelgate-compiled-
      - name: Gate
        env:
          BASE: ${{ github.event.merge_group.base_sha || github.event_name == 'push' && github.event.before || format('origin/{0}', github.base_ref) }}
        working-directory: ${{ env.PROJECT }}
        run: kernelgate gate --base "$BASE" --out "$GITHUB_WORKSPACE/.kernelgate/gate"
      - uses: actions/cache/save@v5
        if: ${{ !cancelled() }} # a red gate is the one that is run again
        with:
          path: ${{ env.CACHES }}
          key: kernelgate-compiled-${{ github.run_id }}
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('.kernelgate/gate/summary.md') != '' }}
        run: cat .kernelgate/gate/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: kernelgate-gate
          path: .kernelgate/gate
          include-hidden-files: true
