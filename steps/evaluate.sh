#!/usr/bin/env bash
# Stage 10: evaluate every system on the held-out bags, and write the report.
#
# usage: steps/evaluate.sh [--nj N] [--cmd CMD] --exp EXP
#
# Reads:  the predictions in EXP/fits/FIT/systems and EXP/fits/FIT/fusion, and the held-out labels
# Writes: EXP/RESULTS, results.tsv, predictions.tsv, report.html and the other tables; EXP/model/MODEL_CARD.md
# Jobs:   one task
# Python: pysrc/voxmood/stages/evaluate.py, and evaluation/ and report/

# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/step.sh"

module=voxmood.commands.experiment_stage

while plan_round $module "$@"; do
  $cmd JOB=1:"$nj" "$logs/evaluate.JOB.log" bash "$round/job.sh" $module JOB >&2 &
  wait_for_round $!
done
