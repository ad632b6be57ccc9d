# shellcheck shell=bash
# Sourced first by every script: strict mode, the environment, locks and the Python entry point.
set -euo pipefail
# shellcheck source=path.sh
. "$(dirname -- "${BASH_SOURCE[0]}")/../path.sh"

VOXMOOD_SCRIPT_FILE=$(realpath -- "$0") # the running script, whose opening comment is its help
export VOXMOOD_SCRIPT_FILE

die() {
  echo "${VOXMOOD_CALLER:-$0}: error: $*" >&2
  exit 2
}

# acquire_lock FILE MESSAGE: lock FILE, or exit with MESSAGE. The lock is released when the last process that
# inherited it exits, so a killed run leaves no stale lock.
acquire_lock() {
  local descriptor flock_error status=0
  { mkdir -p -- "${1%/*}" && touch -- "$1"; } 2>/dev/null ||
    die "cannot write to ${1%/.voxmood*}. Check the path and its permissions."
  exec {descriptor}>"$1"
  flock_error=$(flock --wait 2 --conflict-exit-code 99 "$descriptor" 2>&1) || status=$?
  [ $status != 99 ] || die "$2"
  if [ $status != 0 ] && [ -z "${VOXMOOD_LOCK_WARNING_SHOWN:-}" ]; then
    echo "$0: warning: the file system of ${1%/.voxmood*} does not support locks ($flock_error), so concurrent" \
      "runs in this directory are not detected. Start one run at a time, or have it mounted with lock support." >&2
    export VOXMOOD_LOCK_WARNING_SHOWN=yes
  fi
}

# python_command MODULE[.FUNCTION] ARGS...: run pysrc/voxmood/commands/MODULE.py under the calling script's name.
python_command() (exec_python "$@")

exec_python() {
  # Commands only read lists and schedule jobs, so a BLAS thread pool would just add start-up time.
  OPENBLAS_NUM_THREADS=1 VOXMOOD_SCRIPT=${VOXMOOD_CALLER:-$0} exec "$VOXMOOD_PYTHON" -P -m voxmood.commands "$@"
}

is_environment_current() {
  [ -x "$VOXMOOD_PYTHON" ] &&
    cat "$VOXMOOD_ROOT"/{.python-version,pyproject.toml,constraints.txt} | cmp -s - "$VOXMOOD_ROOT/.venv/installed"
}

if [ "$VOXMOOD_PYTHON" = "$VOXMOOD_ROOT/.venv/bin/python" ] && ! is_environment_current; then
  bash "$VOXMOOD_ROOT/utils/setup.sh"
fi
command -v "$VOXMOOD_PYTHON" >/dev/null ||
  die "there is no Python at $VOXMOOD_PYTHON. Set VOXMOOD_PYTHON to an interpreter that has voxmood's dependencies."
