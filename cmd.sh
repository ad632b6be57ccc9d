# shellcheck shell=bash
# The default job launchers; --cmd and --gpu-cmd override them. On a cluster, for example:
#   train_cmd="utils/slurm.sh --mem 4G"
#   cuda_cmd="utils/slurm.sh --mem 8G --gpu 1"
export train_cmd=${train_cmd:-utils/local.sh}
export cuda_cmd=${cuda_cmd:-$train_cmd} # networks, pretrained encoders and, with --device cuda, i-vectors
