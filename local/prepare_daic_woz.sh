#!/usr/bin/env bash
# DAIC-WOZ (PHQ-8). An interview is one bag of the participant's turns.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command prepare daic_woz "$@"
