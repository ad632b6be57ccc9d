#!/usr/bin/env bash
# Split a data directory into parts, with all of a speaker's utterances in one part.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/common.sh"

python_command data_tools.split_data "$@"
