#!/usr/bin/env bash
# Measure pitch, pauses, rate, voice quality and turn-taking, with no labels or model. See docs/guide/scoring.md.
#
# usage: steps/export_features.sh [options] INPUT OUT
#  e.g.: steps/export_features.sh --praat recordings/ measures/
#
# Reads:  INPUT: an audio file, a directory tree, a sheet or a Kaldi data directory
# Writes: OUT/features.tsv, with a row for every input; and OUT/dictionary.tsv, with each measure's unit and definition
# Jobs:   shards of the recordings that are new or changed
# Python: pysrc/voxmood/vectors/named_measures.py
#
# The exit status is 0 when all inputs were measured, 3 when some were, 4 when none was, and 2 on an error.

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.export_features

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/export_features.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
