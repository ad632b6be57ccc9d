#!/usr/bin/env bash
# The demo: synthetic voices with a simulated severity score, generated from a seed.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command prepare demo "$@"
