#!/usr/bin/env bash
# Report every error in a data directory.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/common.sh"

python_command data_tools.validate_data_dir "$@"
