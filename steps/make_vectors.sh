#!/usr/bin/env bash
# Stage 5: compute the vectors that need no training: prosody, texture, encoders, video and the baselines' inputs.
#
# usage: steps/make_vectors.sh [--nj N] [--cmd CMD] --exp EXP
#
# Reads:  the results of stage 1, the audio and videos, and any precomputed vectors
# Writes: DATA/vectors/NAME/vector.scp, except for a join, which is read from its parts; the augmented copies' vectors
#         in DATA/copies/NAME; and encoder outputs in DATA/encoders/NAME. DATA is EXP/data, or run.sh's --data
# Jobs:   shards of the units that are new or changed, in one round for all vectors
# Python: pysrc/voxmood/stages/make_vectors.py; vectors/kinds.py lists the kinds of vector

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.experiment_stage

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/make_vectors.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
