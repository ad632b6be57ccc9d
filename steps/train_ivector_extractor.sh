#!/usr/bin/env bash
# Stage 3: collect Baum-Welch statistics, and train the total-variability matrix T on them by EM.
#
# usage: steps/train_ivector_extractor.sh [options] UBM_DIR DATA EXTRACTOR_DIR
#        steps/train_ivector_extractor.sh [--nj N] [--cmd CMD] --exp EXP
#  e.g.: steps/train_ivector_extractor.sh --ivector-dim 80 exp/ubm data/train exp/extractor
#
# Reads:  DATA/feats.scp and DATA/vad.scp; UBM_DIR from stage 2, or with Kaldi's final.dubm or final.ubm.
#         The frame options below apply only to Kaldi's UBMs: voxmood's store theirs
# Writes: EXTRACTOR_DIR/stats/stats.scp, extractor.safetensors, ubm.safetensors and `objective`.
#         With --exp: EXP/fits/FIT/stats/NAME and EXP/fits/FIT/extractor/NAME
# Jobs:   a round of shards for the statistics, then EM as in stage 2
# Python: pysrc/voxmood/stages/train_ivector_extractor.py, and stages/em.py

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.ivector_steps

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/train_ivector_extractor.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
