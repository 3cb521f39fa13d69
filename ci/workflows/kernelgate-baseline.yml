# Measures a new baseline and proposes it as a pull request. The GPU runner never holds a token that can write.
name: kernelgate baseline

on: workflow_dispatch

permissions:
  contents: read

jobs:
  measure:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: python3 ci/bootstrap.py -s correctness -- --nightly
      - run: python3 ci/bootstrap.py -s perf -- --nightly --no-peers --accept
      - run: cat .kernelgate/perf/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        with:
          name: baselines
          path: ci/baselines/*.json

  propose:
    needs: measure
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v7
        with:
          name: baselines
          path: ci/baselines
      - name: Open a pull request
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          git switch --create "kernelgate/baseline-$GITHUB_RUN_ID"
          git add ci/baselines
          git -c user.name="github-actions[bot]" -c user.email="41898282+github-actions[bot]@users.noreply.github.com" \
            commit --message "Update the kernelgate baseline"
          git push --set-upstream origin HEAD
          gh pr create --base "$GITHUB_REF_NAME" --title "Update the kernelgate baseline" \
            --body "What changed is in $GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
