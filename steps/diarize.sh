#!/usr/bin/env bash
# Diarise interviews, and identify which speaker is the patient. See docs/guide/studies.md.
#
# usage: steps/diarize.sh [options] INPUT OUT
#  e.g.: steps/diarize.sh --interviewer-voices staff/ interviews/ turns/
#
# Reads:  INPUT: an audio file, a directory tree, a sheet or a Kaldi data directory
# Writes: OUT/rttm; OUT/textgrids/, to correct in Praat; OUT/recordings.tsv, the input as a sheet whose column
#         `turns` names those TextGrids; and OUT/audio/, for recordings that are read through a pipe
# Jobs:   shards of the recordings that are new or changed
# Python: pysrc/voxmood/analysis/diarization/diarizer.py, and commands/diarize.py
#
# The exit status is 0 when all inputs were diarised, 3 when some were, 4 when none was, and 2 on an error.

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.diarize

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/diarize.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
