#!/usr/bin/env bash
# Stage 6: train the chunk networks, and run each on the recordings outside its training set.
#
# usage: steps/train_nnets.sh [--nj N] [--cmd CMD] --exp EXP
#
# Reads:  the features of stage 1, and each fit's training labels
# Writes: EXP/fits/FIT/nnet/NAME/MEMBER/network.safetensors, chunks.scp and `losses`
# Jobs:   one task for each network, which resumes from its last checkpoint
# Python: pysrc/voxmood/stages/train_nnets.py, and nnet/training.py

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.experiment_stage

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/train_nnets.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
