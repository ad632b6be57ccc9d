#!/usr/bin/env bash
# Combine data directories.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/common.sh"

python_command data_tools.combine_data "$@"
