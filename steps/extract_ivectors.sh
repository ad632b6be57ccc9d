#!/usr/bin/env bash
# Stage 4: extract an i-vector for each utterance.
#
# usage: steps/extract_ivectors.sh [options] EXTRACTOR_DIR DATA OUT_DIR
#        steps/extract_ivectors.sh [--nj N] [--cmd CMD] --exp EXP
#  e.g.: steps/extract_ivectors.sh exp/extractor data/test exp/ivectors_test
#
# Reads:  DATA/feats.scp and DATA/vad.scp; EXTRACTOR_DIR from stage 3, or with Kaldi's final.ie and its UBM.
#         The frame options below apply only to Kaldi's extractors: voxmood's store theirs
# Writes: OUT_DIR/ivector.scp, which points into OUT_DIR/.voxmood.cache, and `failed`.
#         With --exp: EXP/fits/FIT/ivectors/NAME
# Jobs:   a round of shards for the statistics, unless stage 3 has them, and one for the i-vectors
# Python: pysrc/voxmood/stages/extract_ivectors.py, and stages/train_ivector_extractor.py for the statistics

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.ivector_steps

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/extract_ivectors.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
