#!/usr/bin/env bash
# A Kaldi data directory, or a directory with train, dev and test subdirectories. Labels are in utt2X or spk2X.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command prepare kaldi "$@"
