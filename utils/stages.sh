# shellcheck shell=bash disable=SC2154,SC2034 # it shares variables with utils/step.sh and run.sh
# The functions of run.sh: option parsing, locking, and the selection of stages and launchers.
LAST_STAGE=10
stage='' stop_stage=$LAST_STAGE nj='' cmd='' gpu_cmd='' is_up_to_date='' unused_stages=''
corpus='' source='' audio='' columns='' data='' exp=''

start_experiment() {
  parse_options "stage stop_stage nj cmd gpu_cmd" "$@"
  if has_help_flag "$@"; then
    python_command settings --help
    exit
  fi
  [[ ${stage:-0} =~ ^([0-9]|10)$ ]] || die "--stage is '$stage', but stages run from 0 to $LAST_STAGE."
  [[ $stop_stage =~ ^(0|[1-9][0-9]{0,5})$ ]] || die "--stop-stage is '$stop_stage', but it must be a stage number."
  [ "${stage:-0}" -le "$stop_stage" ] ||
    die "--stage $stage is greater than --stop-stage $stop_stage. Lower --stage."
  [[ ${nj:-1} =~ ^[1-9][0-9]*$ ]] || die "--nj is '$nj', but it must be an integer of at least 1."
  gpu_cmd=${gpu_cmd:-${cmd:-$cuda_cmd}} cmd=${cmd:-$train_cmd}
  check_launcher "$gpu_cmd"
  check_launcher "$cmd"

  local -a fields
  mapfile -d '' -t fields < <(python_command settings ${stage:+--stage "$stage"} "${python_arguments[@]}")
  [ ${#fields[@]} != 0 ] || exit 2 # Python has printed the error
  corpus=${fields[0]} source=${fields[1]} data=${fields[2]} exp=${fields[3]} device=${fields[4]}
  dry_run=${fields[5]} needs_encoders=${fields[6]} audio=${fields[8]} columns=${fields[9]}
  settings=("${fields[@]:10}")
  [ "${fields[7]}" = 1 ] || run_each_target "${fields[7]}"
  ivector_cmd=$cmd
  [ "$device" != cuda ] || ivector_cmd=$gpu_cmd
  model_cmd=$ivector_cmd # stages 9 and 10 score audio with the finished model
  [ -z "$needs_encoders" ] || model_cmd=$gpu_cmd
  if [ -n "$dry_run" ]; then
    python_command make_fits.dry_run ${stage:+--stage "$stage"} --stop-stage "$stop_stage" "${settings[@]}"
    exit
  fi
  if [ -n "$needs_encoders" ] && [ "$VOXMOOD_PYTHON" = "$VOXMOOD_ROOT/.venv/bin/python" ]; then
    bash "$VOXMOOD_ROOT/utils/setup.sh" --pretrained
  fi
  lock_directory "$exp"
  [ "$data" -ef "$exp" ] || lock_directory "$data"
}

# run_each_target COUNT: run this script for each of COUNT label columns, then write their combined table.
run_each_target() {
  local index
  local -a target_arguments
  for ((index = 0; index < $1; index++)); do
    mapfile -d '' -t target_arguments \
      < <(python_command settings.print_target "$index" ${dry_run:+--dry-run} "${settings[@]}")
    [ ${#target_arguments[@]} != 0 ] || exit 2
    bash "$0" "${target_arguments[@]}" ${stage:+--stage "$stage"} --stop-stage "$stop_stage" ${nj:+--nj "$nj"} \
      --cmd "$cmd" --gpu-cmd "$gpu_cmd" ${dry_run:+--dry-run}
  done
  [ -n "$dry_run" ] || [ "$stop_stage" -lt $LAST_STAGE ] ||
    python_command settings.write_joint_results "${settings[@]}"
  exit
}

lock_directory() {
  acquire_lock "$1/.voxmood.lock" "another run is using $1. Wait for it, or give this one another --exp and --data."
}

# begin_stage N TITLE: print the banner of stage N if it is selected. Return 0 if its step must run.
begin_stage() {
  [ "${stage:-0}" -le "$1" ] && [ "$1" -le "$stop_stage" ] && [ -z "$is_up_to_date" ] || return 1
  printf '[%(%H:%M:%S)T] Stage %s: %s\n' -1 "$1" "$2" >&2
  if [[ " $unused_stages " == *" $1 "* ]]; then
    echo "  Skipped: the configuration needs nothing from this step." >&2
    return 1
  fi
}

# Run steps/make_fits.sh, and set unused_stages (those with no build targets) and is_up_to_date from its output.
make_fits() {
  local summary
  summary=$(VOXMOOD_CALLER=$0 "$VOXMOOD_ROOT/steps/make_fits.sh" ${stage:+--stage "$stage"} "${settings[@]}")
  { read -r unused_stages && read -r is_up_to_date; } <<<"$summary" || true
  [ -z "$stage" ] || is_up_to_date=''
  [ -z "$is_up_to_date" ] || echo "Every stage is up to date." >&2
}

# run_step NAME [OPTIONS...]: run steps/NAME.sh on the experiment. A --cmd in OPTIONS overrides $cmd.
run_step() {
  VOXMOOD_CALLER=steps/$1.sh "$VOXMOOD_ROOT/steps/$1.sh" --exp "$exp" --cmd "$cmd" ${nj:+--nj "$nj"} \
    ${stage:+--force true} "${@:2}"
}

show_results() {
  [ "$stop_stage" -ge $LAST_STAGE ] || return 0
  printf '\nReport: %s\nModel:  %s\n\n' "${exp#"$PWD"/}/report.html" "${exp#"$PWD"/}/model"
  cat -- "$exp/RESULTS"
}
