#!/usr/bin/env bash
# Stage 1: compute MFCCs and voice activity. With --exp, also run the quick analysers on the same decoded audio.
#
# usage: steps/make_mfcc.sh [options] DATA
#        steps/make_mfcc.sh [--nj N] [--cmd CMD] --exp EXP
#  e.g.: steps/make_mfcc.sh --mfcc-config conf/mfcc.conf data/train
#
# Reads:  DATA/wav.scp, and DATA/segments if there is one
# Writes: DATA/feats.scp, vad.scp, utt2num_frames, quality, and `failed`, with the reason for each missing utterance.
#         The archives are in DATA/.voxmood.cache. Feature tables that this step did not write move to DATA/.backup.
#         With --exp: the same in EXP/data/features/NAME, and EXP/data/turns, tracks, landmarks and analyses
# Jobs:   shards of the recordings that are new or changed
# Python: pysrc/voxmood/stages/make_mfcc.py, and analysis/graph.py

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.make_mfcc

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/make_mfcc.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
