#!/usr/bin/env bash
# Compare two experiments' `final`, paired on the held-out bags that they share.
#
# usage: steps/compare.sh EXP_A EXP_B
#  e.g.: steps/compare.sh exp/whisper exp/default
#
# Reads:  each experiment's predictions.tsv. Bags are matched by id
# Writes: nothing. It prints both metrics, and the gain of EXP_A over EXP_B with its interval
# Python: pysrc/voxmood/commands/compare.py

# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command compare "$@" # runs in this process: no jobs
