# Keeps one comment on the pull request up to date. It can write, so it checks nothing out and runs nothing that the pull
# request supplied: the summary is only read as text, and the pull request is found from the commit, not from the artifact.
name: kernelgate comment

on:
  workflow_run:
    workflows: [kernelgate gate]
    types: [completed]

permissions: {}

concurrency:
  group: kernelgate-comment-${{ github.event.workflow_run.head_sha }}

jobs:
  comment:
    if: github.event.workflow_run.event == 'pull_request' && github.event.workflow_run.conclusion != 'cancelled'
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      actions: read
      pull-requests: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      RUN_ID: ${{ github.event.workflow_run.id }}
      RUN_URL: ${{ github.event.workflow_run.html_url }}
      HEAD_SHA: ${{ github.event.workflow_run.head_sha }}
      CONCLUSION: ${{ github.event.workflow_run.conclusion }}
    steps:
      - name: Write or update the comment
        shell: bash
        run: |
          cd "$RUNNER_TEMP"
          numbers=$(gh api --paginate "repos/$GH_REPO/pulls" --jq '.[] | select(.head.sha == env.HEAD_SHA) | .number')
          {
            printf '<!-- kernelgate -->\n[The gate](%s) for %s ended with **%s**.\n\n' "$RUN_URL" "$HEAD_SHA" "$CONCLUSION"
            if gh run download "$RUN_ID" --name kernelgate-gate --dir result >&2 && [ -f result/summary.md ]; then
              head -c 60000 result/summary.md
            fi
          } > comment.md
          ours='.[] | select(.user.login == "github-actions[bot]" and (.body | startswith("<!-- kernelgate -->"))) | .id'
          for number in $numbers; do
            comment=$(gh api --paginate "repos/$GH_REPO/issues/$number/comments" --jq "$ours" | sed -n 1p)
            if [ -n "$comment" ]; then
              gh api --silent --method PATCH "repos/$GH_REPO/issues/comments/$comment" --field body=@comment.md
            else
              gh api --silent "repos/$GH_REPO/issues/$number/comments" --field body=@comment.md
            fi
          done
