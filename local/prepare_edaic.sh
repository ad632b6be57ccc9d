#!/usr/bin/env bash
# E-DAIC (PHQ-8). An interview is one bag of its transcribed turns.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command prepare edaic "$@"
echo "  E-DAIC's transcripts name no speaker, so some of the interviewer's speech may remain." >&2
