#!/usr/bin/env bash
# Cherry-picks a commit onto a release branch, in a worktree of its own. The branch moves only if the quick tests pass.
set -euo pipefail
fail() { echo "$*" >&2; exit 1; }

[ -n "${1:-}" ] && [ -n "${2:-}" ] || fail "Usage: make backport COMMIT=<commit> TO=releases/vX.Y"
branch=$2
root=$(git rev-parse --show-toplevel)
commit=$(git rev-parse --quiet --verify "$1^{commit}") || fail "There is no commit $1."
base=$(git rev-parse --quiet --verify "refs/heads/$branch" || git rev-parse --quiet --verify "refs/remotes/origin/$branch") ||
  fail "There is no branch $branch, here or on origin. Create it first: git branch $branch <tag>"
if git worktree list --porcelain | grep -qxF "branch refs/heads/$branch"; then
  fail "$branch is checked out. Switch that checkout to another branch first."
fi

tree=$(mktemp -d)
trap 'cd "$root"; git worktree remove --force "$tree" || rm -rf "$tree"' EXIT
git worktree add --quiet --detach "$tree" "$base"
cd "$tree"

if ! git cherry-pick -x "$commit" >/dev/null 2>&1; then
  conflicts=$(git diff --name-only --diff-filter=U)
  if [ -z "$conflicts" ] && git rev-parse --quiet --verify CHERRY_PICK_HEAD >/dev/null && git diff --quiet HEAD; then
    fail "$branch already has this change."
  fi
  fail "${commit:0:12} does not apply to $branch. Nothing was changed. Conflicts:
${conflicts:-(none: it is a merge, or git has no user name)}
To resolve it by hand:
  git worktree add ../backport $branch && cd ../backport
  git cherry-pick -x $commit
  (edit the files, then) git add -u && git cherry-pick --continue && make test-quick
  cd - && git worktree remove ../backport"
fi

# This checkout's environment runs the worktree's code, which comes first on the path.
# The branch's own Makefile says which tests are the quick ones.
[ -x "$root/.venv/bin/python" ] || make -C "$root" install
make -s test-quick VENV="$root/.venv" INSTALLED= PARALLEL= ARGS=-q ||
  fail "The quick tests fail on $branch with this change. Nothing was changed."

git branch --force --no-track "$branch" HEAD
echo "$branch is now at $(git rev-parse --short HEAD). Publish it with: git push origin $branch"
