#!/usr/bin/env bash
# RAVDESS, audio or video.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command prepare ravdess "$@"
