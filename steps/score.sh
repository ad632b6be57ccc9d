#!/usr/bin/env bash
# Score recordings with a trained model. This is research software, not a diagnostic device.
#
# usage: steps/score.sh [options] MODEL INPUT OUT
#  e.g.: steps/score.sh exp/mine/model new_recordings/ scores/
#
# Reads:  the model folder MODEL, and INPUT: an audio file, a directory tree, a sheet or a Kaldi data directory
# Writes: OUT/scores.tsv, with a score for every input or the reason that there is none; and, where the input has
#         bags, speakers or labels, bags.tsv, speakers.tsv and results.tsv
# Jobs:   shards of the recordings that are new or changed
# Python: pysrc/voxmood/scoring/batch.py, and model/scorer.py
#
# The exit status is 0 when all inputs were scored, 3 when some were, 4 when none was, and 2 on an error.

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.score

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/score.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
