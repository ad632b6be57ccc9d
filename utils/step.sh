# shellcheck shell=bash
# Sourced by run.sh and by every script in steps/. A step is this loop:
#
#   while plan_round "$module" "$@"; do    the scheduler lists the pending tasks in the directory $round
#     $cmd JOB=1:$nj LOG ... &             the launcher runs a job array, whose jobs claim those tasks
#     wait_for_round $!
#   done
#
# Most steps need one round. After the last, the staged files are moved into the output directory.
# shellcheck source=utils/common.sh
. "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
# shellcheck source=utils/parse_options.sh
. "$VOXMOOD_ROOT/utils/parse_options.sh"
# shellcheck source=cmd.sh
. "$VOXMOOD_ROOT/cmd.sh"
set -f # $cmd is split into words, which must not undergo glob expansion

cmd=$train_cmd nj='' logs='' round='' scheduler_command=()

# check_launcher CMD: exit if the program of CMD is not found. Paths such as utils/... resolve from any directory.
check_launcher() {
  local program
  read -r program _ <<<"$1"
  command -v -- "$program" >/dev/null || [ -f "$VOXMOOD_ROOT/$program" ] ||
    die "--cmd: there is no launcher '$program'. Use utils/local.sh, utils/slurm.sh or your own run.pl."
}

# exec_recipe_script SCRIPT ARGS...: execute SCRIPT, relative to $VOXMOOD_ROOT, which may contain spaces.
exec_recipe_script() {
  [ ! -x "$VOXMOOD_ROOT/$1" ] || exec "$VOXMOOD_ROOT/$1" "${@:2}"
  exec bash "$VOXMOOD_ROOT/$1" "${@:2}" # some installers drop the executable bit
}

has_help_flag() {
  [[ " $* " == *" --help "* || " $* " == *" -h "* ]]
}

# plan_round MODULE ARGS...: return 0 while there are jobs to run, and set cmd, nj, logs and round for them.
# logs and round contain no shell metacharacters, whatever the user's paths are, so they are safe for any launcher.
plan_round() {
  local plan
  if [ -n "$round" ]; then
    plan=$(<"$round/next") # from wait_for_round
  else
    scheduler_command=(plan "$(basename -- "$VOXMOOD_SCRIPT_FILE" .sh)" "$1")
    parse_options cmd "${@:2}"
    check_launcher "$cmd"
    command -v -- "${cmd%% *}" >/dev/null || cmd="exec_recipe_script $cmd"
    if has_help_flag "$@"; then
      python_command "${scheduler_command[@]}" start --help
      exit
    fi
    plan=$(python_command "${scheduler_command[@]}" start "${python_arguments[@]}") || exit
    [ -z "$plan" ] || acquire_lock "$(dirname -- "${plan##* }")/lock" \
      "another run is writing to the same directory. Wait for it, or stop it."
  fi
  # shellcheck disable=SC2034 # the steps read them
  [ -n "$plan" ] && read -r nj logs round <<<"$plan"
}

# wait_for_round PID: wait for the launcher. The scheduler shows progress meanwhile, then lists the next round.
wait_for_round() {
  local launcher_pid=$1 scheduler_pid signal status=0
  exec_python "${scheduler_command[@]}" follow "$round" "$launcher_pid" >"$round/next" &
  scheduler_pid=$!
  for signal in HUP INT TERM; do # stop the jobs, then re-raise the signal
    # shellcheck disable=SC2064
    trap "kill $launcher_pid $scheduler_pid 2>/dev/null || true; wait; trap - $signal; kill -$signal $$" "$signal"
  done
  { wait "$launcher_pid" || status=$?; } 2>/dev/null # suppress bash's message about a signalled child
  echo "$status" >"$round/status"
  wait "$scheduler_pid" || exit
  trap - HUP INT TERM
}
