#!/usr/bin/env bash
# Write the synthetic trial of docs/tutorial.md: a directory tree of recordings, and an export of ratings.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command prepare.make_demo_trial "$@"
