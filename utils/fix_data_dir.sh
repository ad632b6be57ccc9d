#!/usr/bin/env bash
# Sort a data directory and drop its incomplete utterances, keeping a backup.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/common.sh"

python_command data_tools.fix_data_dir "$@"
