# Everything, with new inputs each night, against the stored baseline. The runs are kept on the branch kernelgate-history,
# and the site that is made of them goes to GitHub Pages. The GPU runner never holds a token that can write.
name: kernelgate nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: kernelgate-nightly

jobs:
  nightly:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/cache@v5
        with:
          path: |
            ~/.triton/cache
            ~/.cache/kernelgate
          key: kernelgate-compiled-${{ github.run_id }}
          restore-keys: kernelgate-compiled-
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
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: kernelgate-nightly
          path: .kernelgate
          include-hidden-files: true

  keep:
    needs: nightly
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # for the order of the commits
      - uses: actions/download-artifact@v7
        with:
          name: kernelgate-nightly
          path: ${{ runner.temp }}/tonight
      - name: Add tonight's runs to the history
        run: |
          if git fetch origin kernelgate-history; then
            git worktree add -B kernelgate-history "$RUNNER_TEMP/history" FETCH_HEAD
          else
            git worktree add --detach "$RUNNER_TEMP/history"
            git -C "$RUNNER_TEMP/history" switch --orphan kernelgate-history
          fi
          cd "$RUNNER_TEMP/history"
          cp ../tonight/history/*.json .
          git add .
          git -c user.name="github-actions[bot]" -c user.email="41898282+github-actions[bot]@users.noreply.github.com" \
            commit --allow-empty --message "Add the runs of $GITHUB_SHA"
          git push origin kernelgate-history
          git -C "$GITHUB_WORKSPACE" config --local --unset-all "http.$GITHUB_SERVER_URL/.extraheader" || true
      - name: Build the site
        run: python3 ci/bootstrap.py -s dashboard -- --store "$RUNNER_TEMP/history" --out "$RUNNER_TEMP/site"
      - uses: actions/upload-pages-artifact@v4
        with:
          path: ${{ runner.temp }}/site

  publish:
    needs: keep
    if: ${{ !cancelled() && needs.keep.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      pages: write
      id-token: write
    environment: github-pages
    steps:
      - uses: actions/deploy-pages@v4
