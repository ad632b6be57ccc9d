#!/usr/bin/env bash
# Stage 9: fuse the systems, weight and calibrate `final`, and assemble the model folder.
#
# usage: steps/fuse.sh [--nj N] [--cmd CMD] --exp EXP
#
# Reads:  EXP/fits/FIT/systems/NAME, and the extractors and networks of the fit `main`
# Writes: EXP/fits/FIT/fusion/final.tsv, and EXP/model
# Jobs:   a round with one task for each fit, then one for the model
# Python: pysrc/voxmood/stages/fuse.py, stages/model_target.py and training/fusion.py

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.experiment_stage

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/fuse.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
