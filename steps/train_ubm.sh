#!/usr/bin/env bash
# Stage 2: train a universal background model (UBM), a mixture of diagonal Gaussians, by EM.
#
# usage: steps/train_ubm.sh [options] DATA NUM_GAUSS UBM_DIR
#        steps/train_ubm.sh [--nj N] [--cmd CMD] --exp EXP
#  e.g.: steps/train_ubm.sh data/train 64 exp/ubm
#
# Reads:  DATA/feats.scp and DATA/vad.scp
# Writes: UBM_DIR/ubm.safetensors, its Kaldi equivalents final.dubm and delta_opts, and `objective`.
#         With --exp: EXP/fits/FIT/ubm/NAME
# Jobs:   one task trains a UBM in memory. Above 1 GB of frames, each iteration is a round of shards and an update round
# Python: pysrc/voxmood/stages/train_ubm.py, and stages/em.py

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.ivector_steps

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/train_ubm.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
