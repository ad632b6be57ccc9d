#!/usr/bin/env bash
# Train and evaluate a model on a corpus of rated recordings. See ./run.sh --help and docs/guide/training.md.
# shellcheck source=utils/step.sh
. "$(dirname -- "$(realpath -- "$0")")/utils/step.sh"
# shellcheck source=utils/stages.sh
. "$VOXMOOD_ROOT/utils/stages.sh"

start_experiment "$@" # sets $corpus, $source, $data and $exp, and locks the experiment

if begin_stage 0 "data lists"; then
  "$VOXMOOD_ROOT/local/prepare_$corpus.sh" --audio "$audio" --columns "$columns" "${source:-$data/demo}" "$data/all"
fi
make_fits # labels, bags and the list of fits; every stage below runs over all the fits

if begin_stage 1 "MFCCs and voice activity"; then run_step make_mfcc; fi
if begin_stage 2 "universal background model"; then run_step train_ubm --cmd "$ivector_cmd"; fi
if begin_stage 3 "total-variability matrix"; then run_step train_ivector_extractor --cmd "$ivector_cmd"; fi
if begin_stage 4 "i-vectors"; then run_step extract_ivectors --cmd "$ivector_cmd"; fi
if begin_stage 5 "other vectors"; then run_step make_vectors ${needs_encoders:+--cmd "$gpu_cmd"}; fi
if begin_stage 6 "chunk networks"; then run_step train_nnets --cmd "$gpu_cmd"; fi
if begin_stage 7 "bag-level pooling"; then run_step pool_chunks; fi
if begin_stage 8 "classifiers and regressors"; then run_step train_backends; fi
if begin_stage 9 "fusion and the model folder"; then run_step fuse --cmd "$model_cmd"; fi
if begin_stage 10 "evaluation and report"; then run_step evaluate --cmd "$model_cmd"; fi

show_results
