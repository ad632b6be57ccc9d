#!/usr/bin/env bash
# AVEC 2018 (bipolar disorder, YMRS). Its test set has no labels, and still gets predictions.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command prepare avec2018 "$@"
