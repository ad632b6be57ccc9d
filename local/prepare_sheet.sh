#!/usr/bin/env bash
# A sheet with one row for each recording or segment (docs/guide/data.md).
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command prepare sheet "$@"
