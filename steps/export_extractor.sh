#!/usr/bin/env bash
# Write an extractor in Kaldi's formats. Kaldi's ivector-extract then outputs one more dimension than voxmood:
# drop the first, which encodes the mean.
#
# usage: steps/export_extractor.sh EXTRACTOR_DIR OUT_DIR
#
# Reads:  EXTRACTOR_DIR/extractor.safetensors
# Writes: OUT_DIR/final.ie, final.dubm and delta_opts
# Python: pysrc/voxmood/commands/ivector_steps.py, and formats/kaldi/models.py

# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command ivector_steps.export_extractor "$@" # runs in this process: no jobs
