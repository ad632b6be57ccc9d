#!/usr/bin/env bash
# Run the tests, setting up .venv first if necessary. Arguments go to pytest.
set -euo pipefail
cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
# shellcheck source=path.sh
. ./path.sh

[ "$VOXMOOD_PYTHON" != "$VOXMOOD_ROOT/.venv/bin/python" ] || utils/setup.sh --dev
# The scores in tests/released were recorded with OpenBLAS's AVX2 kernels. See its README.
! grep -qw avx2 /proc/cpuinfo || export OPENBLAS_CORETYPE=Haswell
OMP_NUM_THREADS=1 exec "$VOXMOOD_PYTHON" -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile "$@"
