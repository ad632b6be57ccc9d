#!/usr/bin/env bash
# Run the speed benchmarks in sequence. See docs/benchmarks.md.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

[ $# -ge 2 ] || die "usage: $0 CORPUS WORK [NAME...]
CORPUS holds speechocean762's utterances.csv and recordings.csv. WORK is a working directory with 10 GB free.
NAME is ivectors, ivectors-large, scaling, networks, scoring, incremental or interfaces (default: all).
Optional: OPENSMILE=a Python with opensmile, ENCODER=a pretrained encoder, VIDEO=a video of a face."
corpus=$1 work=$2
shift 2
[ $# -gt 0 ] || set -- ivectors ivectors-large scaling networks scoring incremental interfaces
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
"$VOXMOOD_PYTHON" -m compileall -q "$VOXMOOD_ROOT/pysrc" # as an installation does

run_benchmark() { "$VOXMOOD_PYTHON" "$VOXMOOD_ROOT/benchmarks/$1.py" "${@:2}"; }

for name; do
  printf '\n== %s\n' "$name"
  case $name in
  ivectors | scaling) run_benchmark "$name" "$corpus/utterances.csv" "$work" ;;
  ivectors-large) run_benchmark ivectors "$corpus/utterances.csv" "$work" --num-gauss 512 --ivector-dim 200 ;;
  networks) run_benchmark networks && run_benchmark networks --threads 1 ;;
  scoring) run_benchmark scoring "$corpus/recordings.csv" "$work" ${OPENSMILE:+--opensmile "$OPENSMILE"} ;;
  incremental) run_benchmark incremental "$corpus/recordings.csv" "$work" ;;
  interfaces)
    run_benchmark interfaces "$corpus/utterances.csv" "$work" \
      ${ENCODER:+--encoder "$ENCODER"} ${VIDEO:+--video "$VIDEO"}
    ;;
  *) die "there is no benchmark '$name'. Run $0 with no arguments for their names." ;;
  esac
done
