#!/usr/bin/env bash
# Recalibrate a model for a new site, from a few rated speakers recorded there. Ten or more are best.
#
# usage: steps/recalibrate.sh [options] MODEL LABELLED_INPUT NEW_MODEL
#  e.g.: steps/recalibrate.sh exp/mine/model local_ratings.csv exp/mine_local
#
# Reads:  the model folder MODEL, and LABELLED_INPUT: a sheet or a Kaldi data directory, with speakers and ratings
# Writes: the model folder NEW_MODEL. It prints the cross-validated error before and after recalibration,
#         which the model card also records
# Python: pysrc/voxmood/scoring/recalibration.py, and clinical/recalibration.py

# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command recalibrate "$@" # scores a few recordings in this process: no jobs
