#!/usr/bin/env bash
# Copy a subset of a data directory's utterances.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/common.sh"

python_command data_tools.subset_data_dir "$@"
