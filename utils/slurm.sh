#!/usr/bin/env bash
# Run jobs as a Slurm job array, with the command line and logs of Kaldi's slurm.pl. See docs/guide/clusters.md.
utils=$(CDPATH='' cd -P -- "$(dirname -- "$(realpath -- "$0")")" && pwd)
# shellcheck source=utils/launcher_common.sh
. "$utils/launcher_common.sh"

print_usage() {
  cat <<USAGE
usage: $0 [options] [JOB=1:N] LOG COMMAND...
Run COMMAND on Slurm, once for each JOB, with its output in LOG, and wait until all jobs have ended.

  --config FILE      the mapping from these options to sbatch's (default: conf/slurm.conf)
  --max-jobs-run N   concurrent jobs (default: no limit)
  --mem SIZE         memory for one job, like 4G
  --num-threads N    cores for one job
  --gpu N            GPUs for one job
The configuration may define more options; the bundled one has --time and --partition.

example: $0 --mem 2G JOB=1:4 exp/log/count.JOB.log wc -l data/split4/JOB/utt2spk
USAGE
}

# find_recipe_file NAME: print the path of NAME in the working directory or, failing that, in the recipe.
find_recipe_file() { [[ -f $1 ]] && echo "./$1" || echo "${utils%/*}/$1"; }

# append_sbatch_arguments TEXT [VALUE]: append the shell-quoted words of TEXT to `sbatch`, with VALUE for $0.
append_sbatch_arguments() {
  # shellcheck disable=SC2016,SC2034
  local value=${2:-} text=${1//'$0'/'${value}'}
  (eval "sbatch+=($text)") 2>/dev/null || die "$config: cannot read '$1'. Check its quotes and variables."
  eval "sbatch+=($text)"
}

# Set the array `sbatch` to the configured command, followed by the translation of each option.
read_config() {
  local config=${options[config]-$(find_recipe_file conf/slurm.conf)} line line_number=0 name value rule word
  local -A rules=()
  [[ -f $config && -r $config ]] || die "cannot read $config. Check the path given to --config."
  sbatch=()
  while read -r line || [[ $line ]]; do
    ((++line_number))
    line=${line#$'\xef\xbb\xbf'} line=${line%$'\r'} line=${line%%#*}
    if [[ $line =~ ^command[[:space:]]+(.+) ]]; then
      sbatch=() && append_sbatch_arguments "${BASH_REMATCH[1]}"
    elif [[ $line =~ ^option[[:space:]]+([A-Za-z0-9_-]+)=([^[:space:]]+)(.*) ]]; then
      rules[${BASH_REMATCH[1]//-/_}=${BASH_REMATCH[2]}]=${BASH_REMATCH[3]}
    elif [[ $line =~ ^default[[:space:]]+([A-Za-z0-9_-]+)=([^[:space:]]+)[[:space:]]*$ ]]; then
      : "${options[${BASH_REMATCH[1]//-/_}]=${BASH_REMATCH[2]}}"
    elif [[ $line ]]; then
      die "$config, line $line_number: cannot read '$line'." \
        "Write 'command sbatch ...', 'option NAME=VALUE ...' or 'default NAME=VALUE'."
    fi
  done <"$config"
  ((${#sbatch[@]})) || die "$config has no command. Add the line 'command sbatch'."
  check_count max_jobs_run 1
  for name in "${!options[@]}"; do
    [[ $name == config || $name == max_jobs_run ]] && continue
    value=${options[$name]} rule=$name=$value
    [[ ${rules[$rule]+set} ]] || rule="$name=*"
    [[ ${rules[$rule]+set} ]] ||
      die "$config has no rule for --${name//_/-} $value. Check the name, or add a line 'option $name=* ...'."
    append_sbatch_arguments "${rules[$rule]}" "$value"
  done
  for word in "${sbatch[@]}"; do
    case $word in
    -M* | --cluster | --clusters | --cluster=* | --clusters=*)
      die "$config chooses a cluster for sbatch alone. Export SLURM_CLUSTERS instead, which squeue follows too."
      ;;
    -W | --wait) die "$config gives sbatch $word, which hides a failed job's cause. Remove it: this script waits." ;;
    esac
  done
}

# sbatch, squeue and scancel read different environment variables, but must all select the same jobs.
check_environment() {
  [[ ! ${SBATCH_CLUSTERS:-} || $SBATCH_CLUSTERS == "${SLURM_CLUSTERS:-}" ]] ||
    die "SBATCH_CLUSTERS chooses a cluster for sbatch alone, where squeue and scancel would not find the jobs." \
      "Unset it, and export SLURM_CLUSTERS=$SBATCH_CLUSTERS, which all three follow."
  unset "${!SQUEUE_@}" "${!SCANCEL_@}" # their filters would hide this launch's jobs
  unset SBATCH_WAIT SBATCH_INPUT       # this script waits, and jobs read no input
}

# Set `array_size`, the maximum number of tasks in one job array.
read_array_size() {
  local settings
  settings=$(scontrol show config 2>/dev/null)
  array_size=1001 # Slurm's default
  [[ $settings =~ MaxArraySize\ *=\ *([0-9]+) ]] && array_size=${BASH_REMATCH[1]}
  [[ $settings =~ max_array_tasks=([0-9]+) ]] && ((BASH_REMATCH[1] < array_size)) && array_size=${BASH_REMATCH[1]}
  ((array_size)) || die "this cluster has job arrays turned off. Run the recipe in one job, with utils/local.sh."
}

# Set `queue` to a line of "ARRAY TASK STATE REASON" for each task with this job name. Ended tasks stay
# listed for MinJobAge, so sacct is not needed. Retry until a deadline, in case the controller is restarting.
read_queue() {
  local deadline=$((SECONDS + 10 * timeout_seconds)) warned=''
  until queue=$(squeue --noheader --all --array --states=all "${job_filter[@]}" --format='%F %K %T %r' \
    2>"$error_file"); do
    if ((SECONDS >= deadline)) || [[ ! $submitted ]]; then
      [[ ! $submitted ]] || cancel_jobs
      die "squeue fails: $(tail -n 1 -- "$error_file"). Check that Slurm is up, then rerun."
    fi
    [[ $warned ]] || echo "$0: squeue fails: $(tail -n 1 -- "$error_file"). Trying again." >&2
    warned=yes
    wait_poll_interval
  done
}

has_ended() {
  [[ $1 =~ ^(BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT)$ ]]
}

# Sleep for a tenth of the elapsed time, from 0.2 to 10 s: low latency for short jobs, few queries for long ones.
wait_poll_interval() {
  local tenths=$((SECONDS < 2 ? 2 : SECONDS > 100 ? 100 : SECONDS))
  sleep "$((tenths / 10)).$((tenths % 10))" >/dev/null 2>&1 &
  wait $!
}

cancel_jobs() { scancel --quiet "${job_filter[@]}"; }

# On a signal: cancel the jobs, and remove the temporary files and the empty logs of jobs that never started.
# shellcheck disable=SC2046,SC2317,SC2329
abort_launch() {
  local job empty_logs=()
  kill $(jobs -p) 2>/dev/null
  cancel_jobs
  for ((job = from; job <= to; job++)); do
    select_job "$job"
    [[ -s $job_log || ! -f $job_log ]] || empty_logs+=("$job_log")
  done
  # NFS cannot remove open files; the next launch removes those.
  rm -rf -- "${empty_logs[@]}" "$queue_directory/$name".* 2>/dev/null
}

# A launcher killed by SIGKILL leaves its jobs queued or running. They must end before new jobs write the same files.
cancel_orphaned_jobs() {
  local deadline='' state active_count completing_count
  while :; do
    read_queue
    active_count=0 completing_count=0
    while read -r _ _ state _; do
      [[ ! $state ]] || has_ended "$state" || ((++active_count))
      [[ $state != COMPLETING ]] || ((++completing_count))
    done <<<"$queue"
    ((active_count)) || return 0
    if [[ ! $deadline ]]; then
      ((active_count == completing_count)) ||
        echo "$0: cancelling $((active_count - completing_count)) jobs left by an earlier launch of $log" >&2
      deadline=$((SECONDS + 5 * timeout_seconds))
    fi
    ((SECONDS <= deadline)) ||
      die "the jobs of an earlier launch did not stop. Rerun once 'squeue ${job_filter[*]}' shows none."
    cancel_jobs
    wait_poll_interval
  done
}

# Run one task on a compute node. Only its status file indicates success, so that file is written at the end.
# shellcheck disable=SC2317,SC2329
run_task() {
  local job=$(($1 + SLURM_ARRAY_TASK_ID))
  select_job "$job"
  cd -- "$working_directory" && rm -f -- "$launch_directory/$job.status" || exit
  {
    echo "# Running on $HOSTNAME as Slurm job ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    run_job "${SLURM_CPUS_PER_TASK:-1}" "$prelude"
    echo "# Finished at $end_time with status $status"
  } >"$job_log" 2>&1 || exit
  echo "$status" >"$launch_directory/$job.status" || exit
  exit "$status"
}

write_script() {
  # shellcheck disable=SC2034
  local working_directory=$PWD prelude
  printf -v prelude '. %q; ' "$(find_recipe_file path.sh)"
  echo '#!/usr/bin/env bash'
  declare -p working_directory prelude launch_directory job_variable log command
  declare -f select_job run_job run_task
  echo 'run_task "$@"'
}

# run_sbatch ARGS...: run sbatch, and copy its standard error to `error_file`.
run_sbatch() (
  set -o pipefail
  { "${sbatch[@]}" "$@" 2>&1 >&3 | tee -- "$error_file" >&2; } 3>&1
)

# report_submit_error COUNT: exit with the reason why sbatch rejected COUNT jobs.
report_submit_error() {
  local sbatch_errors
  sbatch_errors=$(<"$error_file")
  if [[ $sbatch_errors =~ [A-Za-z]*(Max|Grp)SubmitJob[A-Za-z]* ]]; then
    die "$1 more jobs would exceed Slurm's submit limit, MaxSubmitJobs or GrpSubmitJobs (${BASH_REMATCH[0]})." \
      "Lower --nj, or wait for your other jobs to end. Pending jobs count, so --max-jobs-run doesn't help."
  elif [[ $sbatch_errors == *"accounting/QOS policy"* ]]; then
    die "$1 jobs exceed a limit of your Slurm account or QOS: the submit limit (MaxSubmitJobs), or one on" \
      "size or time. Lower --nj, --num-threads, --mem or --time." \
      "'sacctmgr show qos' and 'show assoc' list the limits."
  fi
  die "'${sbatch[*]}' did not submit the jobs. Check the options and the configuration."
}

# submit_array FROM TO: set `array_id`. Task indices start at 0, since Slurm limits the index as well as the size.
submit_array() {
  local job output sbatch_output limit=${options[max_jobs_run]:+%${options[max_jobs_run]}}
  for ((job = $1; job <= $2; job++)); do
    select_job "$job"
    [[ $job_log != ?*/* || -d ${job_log%/*} ]] || mkdir -p -- "${job_log%/*}"
    # Truncate the log, or a job that never starts would appear to have the output of an earlier launch.
    : >"$job_log" || die "cannot write $job_log. Check the directory's permissions and free space."
  done
  # Slurm expands % in the whole path, the working directory included. A backslash turns expansion off,
  # so Slurm's messages are discarded if the path contains one.
  output=$(realpath -- "$launch_directory")
  [[ $output == *\\* ]] && output=/dev/null || output=${output//%/%%}/%A_%a.out
  submitted=yes
  # These options follow the configuration's, so they override those and the SBATCH_* variables.
  if ! sbatch_output=$(run_sbatch --parsable "--job-name=$name" "--array=0-$(($2 - $1))$limit" \
    "--output=$output" "--error=$output" "$launch_directory/task.sh" "$1") ||
    ! [[ ${sbatch_output##*$'\n'} =~ ^([0-9]+)(\;|$) ]]; then
    cancel_jobs # sbatch can time out although the controller accepted the array
    report_submit_error $(($2 - $1 + 1))
  fi
  array_id=${BASH_REMATCH[1]}
}

# wait_for_array FROM: wait until the array has ended, and keep each job's final state in `states`.
wait_for_array() {
  local id task state reason waiting=yes running next_notice_time=$((SECONDS + 60))
  while [[ $waiting ]]; do
    wait_poll_interval
    read_queue
    waiting='' running=''
    while read -r id task state reason; do
      [[ $id == "$array_id" ]] || continue
      if has_ended "$state"; then
        [[ $task == *[!0-9]* ]] || states[$1 + task]=$state
      elif [[ $state == PENDING ]]; then
        waiting=$reason
      else
        waiting=$state running=yes
      fi
    done <<<"$queue"
    if [[ $waiting && ! $running ]] && ((SECONDS >= next_notice_time)); then
      echo "$0: Slurm job $array_id is waiting in the queue ($waiting)." >&2
      next_notice_time=$((SECONDS + 3600))
    fi
  done
}

# Listing a directory invalidates the NFS client's cache of it. The jobs' results are in the parents of their logs.
refresh_directories() {
  local directory=$launch_directory
  while ls -f -- "$directory" && [[ $directory == ?*/* ]]; do directory=${directory%/*}; done >/dev/null 2>&1
}

# describe_failure JOB OUTPUT: print why the job failed, if it did. OUTPUT is the file of Slurm's messages.
describe_failure() {
  local state=${states[$1]:-} status='' output=''
  [[ ! -s $launch_directory/$1.status ]] || status=$(<"$launch_directory/$1.status")
  [[ ! -s $2 ]] || output=$(<"$2")
  if [[ $state == OUT_OF_MEMORY || $output =~ oom[-_]kill|[Ee]xceeded\ (job\ )?memory\ limit ]]; then
    echo "ran out of memory (raise --mem)"
  elif [[ $status == 0 && $state =~ ^(COMPLETED|FAILED|)$ ]]; then
    return # in other states Slurm stopped the job, which can handle SIGTERM and exit with 0 before it has finished
  elif [[ $state == TIMEOUT || $output == *"DUE TO TIME LIMIT"* ]]; then
    echo "ran out of time (raise --time, or use more jobs)"
  elif [[ $state == CANCELLED ]]; then
    echo "was cancelled"
  elif [[ $status && $status != 0 ]]; then
    describe_status "$status"
  elif [[ $state == COMPLETED || $state == FAILED || ! $state ]]; then
    echo "left no exit status (it was killed, or its node can't write to this directory)"
  else
    echo "ended in Slurm's state $state"
  fi
}

# collect_failures FROM TO: fill `failures`. Wait up to timeout_seconds for the status files of completed jobs.
collect_failures() {
  local job output reason deadline=$((SECONDS + timeout_seconds))
  refresh_directories
  for ((job = $1; job <= $2; job++)); do
    while [[ ! -s $launch_directory/$job.status && ${states[job]:-COMPLETED} == COMPLETED ]] &&
      ((SECONDS < deadline)); do
      wait_poll_interval
      refresh_directories
    done
    output=$launch_directory/${array_id}_$((job - $1)).out
    reason=$(describe_failure "$job" "$output")
    [[ $reason ]] || continue
    failures[job]=$reason
    select_job "$job"
    { cat -- "$output" 2>/dev/null; echo "# Slurm job ${array_id}_$((job - $1)) $reason"; } >>"$job_log"
  done
}

parse_arguments "$@"
read_config
for program in "${sbatch[0]}" squeue scancel; do
  command -v "$program" >/dev/null ||
    die "$program is not on PATH. Run on a cluster's login node, or use utils/local.sh."
done
timeout_seconds=${VOXMOOD_PATIENCE:-60} submitted='' states=()
[[ $timeout_seconds =~ ^[1-9][0-9]*$ ]] ||
  die "VOXMOOD_PATIENCE is '$timeout_seconds', but it must be a number of seconds."
check_environment

# The job name includes a digest of the log's real path. With the user id, it identifies the jobs of this log,
# even if the launcher was killed before sbatch returned their id.
digest=$(realpath -m -- "$log" | sha256sum) stem=${log##*/}
name=${stem//[!A-Za-z0-9._-]/_}-${digest::16}
job_filter=("--user=$UID" "--name=$name")

# Each launch has a new directory, so it holds no stale status file, and no node has cached a file's absence.
queue_directory=$(dirname -- "${log%%"${job_variable:-$stem}"*}x")/q
mkdir -p -- "$queue_directory" ||
  die "cannot create $queue_directory. Check the directory's permissions and free space."
error_file=$queue_directory/$name.errors
from=1 to=0 # the jobs of the current array: none yet
trap_signals abort_launch
cancel_orphaned_jobs
rm -rf -- "$queue_directory/$name".*
launch_directory=$queue_directory/$name.$$.$RANDOM
{ mkdir -- "$launch_directory" && write_script >"$launch_directory/task.sh"; } ||
  die "cannot write in $queue_directory. Check the directory's permissions and free space."

read_array_size
for ((from = first_job; from <= last_job; from += array_size)); do
  to=$((from + array_size - 1 < last_job ? from + array_size - 1 : last_job))
  submit_array "$from" "$to"
  wait_for_array "$from"
  collect_failures "$from" "$to"
done
((${#failures[@]})) || rm -rf -- "$queue_directory/$name".*
report_and_exit
