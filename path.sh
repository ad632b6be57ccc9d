# shellcheck shell=bash
# Set the paths of the recipe and its Python interpreter. Every script sources this, as do Kaldi's cluster launchers.
# To use another environment, export VOXMOOD_PYTHON=/path/to/bin/python.
VOXMOOD_ROOT=$(CDPATH='' cd -P -- "$(dirname -- "$(realpath -- "${BASH_SOURCE[0]}")")" && pwd)

if [ -z "${VOXMOOD_PYTHON:-}" ]; then
  if [ -f "$VOXMOOD_ROOT/.python" ]; then # written by `voxmood init`
    VOXMOOD_PYTHON=$(<"$VOXMOOD_ROOT/.python")
  else
    VOXMOOD_PYTHON=$VOXMOOD_ROOT/.venv/bin/python
  fi
fi
export VOXMOOD_ROOT VOXMOOD_PYTHON
export PYTHONUTF8=1 # decode file names as UTF-8 in any locale

if [ -d "$VOXMOOD_ROOT/pysrc" ]; then
  export PYTHONPATH=$VOXMOOD_ROOT/pysrc${PYTHONPATH:+:$PYTHONPATH}
fi
export PATH=$PATH:$VOXMOOD_ROOT/utils
