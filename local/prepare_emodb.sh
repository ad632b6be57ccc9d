#!/usr/bin/env bash
# The Berlin database of emotional speech.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command prepare emodb "$@"
