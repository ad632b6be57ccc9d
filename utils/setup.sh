#!/usr/bin/env bash
# Create .venv with the Python version in .python-version, and install voxmood at the versions in constraints.txt.
# Every script calls this when .venv is missing or outdated.
# `--dev` adds the test and lint tools, `--pretrained` the encoders, and `--praat` Praat.
# PYTHON selects the interpreter, and uv's environment variables apply. See docs/install.md.
set -euo pipefail
cd -P -- "$(dirname -- "$(realpath -- "$0")")/.."

die() {
  echo "utils/setup.sh: error: $*" >&2
  exit 2
}

run_logged() {
  "$@" >>.venv/setup.log 2>&1 || die "the installation failed: $(tail -n 3 .venv/setup.log). See $PWD/.venv/setup.log."
}

# Print the major and minor version of the interpreter $1, or nothing if it does not run.
get_python_version() {
  "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null || true
}

extra=''
case ${1:-} in
  --dev | --pretrained | --praat) extra=${1#--} ;;
  ?*) die "unknown argument $1. Usage: utils/setup.sh [--dev | --pretrained | --praat]" ;;
esac

# A marker file is a copy of the requirements that were installed. utils/common.sh compares the same files.
is_installed() {
  [ -x .venv/bin/python ] && cat .python-version pyproject.toml constraints.txt | cmp -s - "$1"
}

mkdir -p .venv
exec 9>.venv/lock
flock 9 2>/dev/null || true
is_installed ".venv/installed${extra:+-$extra}" && exit

required_version=$(<.python-version)
if [ -n "${PYTHON:-}" ] && [ "$(get_python_version "$PYTHON")" != "$required_version" ]; then
  die "PYTHON=$PYTHON is not a working Python $required_version." \
    "Unset PYTHON, and set-up finds or downloads that version."
fi

# Extras that are installed stay installed when the environment is updated or rebuilt.
extras=()
for name in dev pretrained praat; do
  if [ "$name" = "$extra" ] || [ -e ".venv/installed-$name" ]; then extras+=("$name"); fi
done

echo "Setting up .venv; this happens once and can take a few minutes." >&2
: >.venv/setup.log
if ! uv=$(command -v uv); then
  uv=.venv/uv/bin/uv
  if ! "$uv" --version &>/dev/null; then
    python3 -m venv --clear .venv/uv >>.venv/setup.log 2>&1 ||
      die "uv is not on PATH, and python3 cannot create an environment to install it in." \
        "Install uv, or python3's venv module."
    run_logged .venv/uv/bin/python -m pip install uv
  fi
fi

if ! grep -qs '^uv = ' .venv/pyvenv.cfg || [ "$(get_python_version .venv/bin/python)" != "$required_version" ]; then
  rm -rf .venv/{bin,include,lib,lib64,share,pyvenv.cfg,installed}
  run_logged "$uv" venv --allow-existing --python "${PYTHON:-$required_version}" .venv
  [ -n "${UV_TORCH_BACKEND:-}" ] ||
    echo "PyPI's torch for Linux includes several GB of CUDA libraries. For the smaller CPU build, stop this and" \
      "rerun with UV_TORCH_BACKEND=cpu" >&2
fi

requirement=.
((${#extras[@]} == 0)) || requirement=".[$(IFS=, && echo "${extras[*]}")]"
run_logged "$uv" pip install --python .venv/bin/python --compile-bytecode --constraints constraints.txt \
  --editable "$requirement"
run_logged .venv/bin/python -m compileall -q pysrc
for marker in installed "${extras[@]/#/installed-}"; do
  cat .python-version pyproject.toml constraints.txt >".venv/$marker"
done
