#!/usr/bin/env bash
# Stage 7: pool the networks' outputs for chunks into one prediction for each bag.
#
# usage: steps/pool_chunks.sh [--nj N] [--cmd CMD] --exp EXP
#
# Reads:  EXP/fits/FIT/nnet/NAME/MEMBER/chunks.scp
# Writes: EXP/fits/FIT/systems/NAME/predictions.tsv and system.safetensors
# Jobs:   one task for each system of each fit
# Python: pysrc/voxmood/stages/systems.py, and training/systems.py

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.experiment_stage

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/pool_chunks.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
