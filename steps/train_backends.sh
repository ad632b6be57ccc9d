#!/usr/bin/env bash
# Stage 8: train the classifiers and regressors on vectors, choosing from each grid on the inner folds.
#
# usage: steps/train_backends.sh [--nj N] [--cmd CMD] --exp EXP
#
# Reads:  the i-vectors of stage 4, the vectors of stage 5, and each fit's training labels
# Writes: EXP/fits/FIT/systems/NAME/predictions.tsv and system.safetensors
# Jobs:   one task for each system of each fit; gated systems follow their gates in a second round
# Python: pysrc/voxmood/stages/systems.py, and training/grid_search.py

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.experiment_stage

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/train_backends.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
