# shellcheck shell=bash
# Shared by local.sh and slurm.sh: Kaldi's launcher command line, its log format, and the failure message.
set -u

die() {
  echo "$0: error: $*" >&2
  exit 2
}

((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404)) ||
  die "this is bash $BASH_VERSION. Put bash 4.4 or newer first on PATH."

declare -A options=()  # values by option name, with underscores for hyphens
declare -a failures=() # failure descriptions by job number

# parse_arguments ARGS...: set options, job_variable, first_job, last_job, log and command. Calls print_usage.
parse_arguments() {
  job_variable='' first_job=1 last_job=1
  while (($#)); do
    case $1 in
    -h | --help) print_usage && exit 0 ;;
    -V) shift ;; # Grid Engine's two options that don't take one value
    -pe) options[num_threads]=${3:-} && shift $(($# < 3 ? $# : 3)) ;;
    --*=*) die "write '${1%%=*} ${1#*=}' instead of '$1'." ;;
    -*)
      local name=${1#-}
      name=${name#-}
      [[ $name && $# -ge 2 ]] || die "option $1 needs a value."
      options[${name//-/_}]=$2
      shift 2
      ;;
    *)
      [[ ! $job_variable && $1 =~ ^[A-Za-z_][A-Za-z0-9_]*=[^/]*$ ]] || break
      parse_range "$1"
      shift
      ;;
    esac
  done
  (($# >= 2)) || { print_usage >&2 && exit 2; }
  log=$1
  shift
  [[ $first_job == "$last_job" || $log == *"$job_variable"* ]] ||
    die "the jobs would overwrite one log, $log. Put $job_variable in its name."
  check_count max_jobs_run 1
  check_count num_threads 1
  check_count gpu 0
  join_command "$@"
}

parse_range() {
  [[ $1 =~ ^([^=]+)=([1-9][0-9]{0,6})(:([1-9][0-9]{0,6}))?$ ]] ||
    die "'$1' is not a range of jobs. Write it like JOB=1:4, with numbers from 1 to 9999999."
  job_variable=${BASH_REMATCH[1]} first_job=${BASH_REMATCH[2]} last_job=${BASH_REMATCH[4]:-${BASH_REMATCH[2]}}
  ((first_job <= last_job)) || die "the range '$1' is empty. Put the smaller number first."
}

# check_count NAME MINIMUM: exit unless the option NAME is unset or an integer of at least MINIMUM.
check_count() {
  local value=${options[$1]-$2}
  [[ $value =~ ^(0|[1-9][0-9]{0,8})$ && $value -ge $2 ]] ||
    die "--${1//_/-} is '$value', but it must be an integer of at least $2."
}

# Kaldi's rule: a word without white space is passed to bash unquoted, so that \| makes a pipe.
join_command() {
  local word
  command=''
  for word; do
    if [[ $word && $word != *[[:space:]]* ]]; then
      command+="$word "
    elif [[ $word == *\"* ]]; then
      command+="'$word' "
    else
      command+="\"$word\" "
    fi
  done
  command=${command% }
}

# select_job N: set job_log and job_command.
select_job() {
  job_log=$log job_command=$command
  if [[ $job_variable ]]; then
    job_log=${log//"$job_variable"/$1} job_command=${command//"$job_variable"/$1}
  fi
}

# run_job THREADS [PRELUDE]: run job_command and print its log, except for the final line.
# Sets status, end_time and elapsed_seconds for that line.
# shellcheck disable=SC2034
run_job() {
  local date='%(%a %b %e %H:%M:%S %Z %Y)T' start=$SECONDS
  printf "# %s\n# Started at $date\n#\n" "$job_command" -1
  { "$BASH" -c "${2:-}$job_command" </dev/null 2>&1; } 2>/dev/null # suppress bash's message about a signal
  status=$? elapsed_seconds=$((SECONDS - start))
  printf -v end_time "%s$date" '' -1
  echo "# Accounting: time=$elapsed_seconds threads=$1"
}

# describe_status STATUS: print a description of the exit STATUS, to follow "job N".
describe_status() {
  local signal
  if (($1 == 137)); then
    echo "was killed (SIGKILL), probably for lack of memory"
  elif (($1 > 128)) && signal=$(kill -l "$1" 2>/dev/null) && [[ $signal ]]; then
    echo "was killed by SIG$signal"
  else
    echo "exited with status $1"
  fi
}

# Exit with 0 if `failures` is empty, and otherwise with 1 and a message about the lowest-numbered failed job.
report_and_exit() {
  local job
  for job in "${!failures[@]}"; do
    select_job "$job"
    echo "$0: ${#failures[@]} of $((last_job - first_job + 1)) jobs failed; job $job ${failures[job]}. See $job_log" >&2
    exit 1
  done
  exit 0
}

# trap_signals FUNCTION: on HUP, INT or TERM, call FUNCTION and re-raise the signal, so that a calling shell stops too.
trap_signals() {
  local signal
  for signal in HUP INT TERM; do
    # shellcheck disable=SC2064
    trap "trap '' HUP INT TERM; $1; trap - $signal; kill -$signal $$" "$signal"
  done
}
