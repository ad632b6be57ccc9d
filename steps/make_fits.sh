#!/usr/bin/env bash
# Stage 0, second half: derive labels, bags and fits from the lists. A fit is a training set with its held-out sets.
#
# usage: steps/make_fits.sh [the options of run.sh]
#
# Reads:  DATA/all, from a script of local/, and the configuration
# Writes: EXP/experiment.json, EXP/fits/list, and each fit's sets as data directories in EXP/fits/FIT/data
# Python: pysrc/voxmood/commands/make_fits.py, and experiment/setup.py

# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command make_fits "$@" # runs in this process: no jobs
