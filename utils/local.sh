#!/usr/bin/env bash
# Run jobs on this machine, with the command line and logs of Kaldi's run.pl. See docs/guide/clusters.md.
[[ $0 == */* ]] && utils=${0%/*} || utils=.
# shellcheck source=utils/launcher_common.sh
. "$utils/launcher_common.sh"

print_usage() {
  cat <<USAGE
usage: $0 [options] [JOB=1:N] LOG COMMAND...
Run COMMAND on this machine, once for each JOB, with its output in LOG.

  --max-jobs-run N   concurrent jobs (default: the core count divided by --num-threads)
  --num-threads N    cores that one job uses; jobs get it as VOXMOOD_NUM_THREADS
  --gpu N            GPUs that one job uses; each running job gets its own
  --pick WHICH       all (default), failed (all but those that succeeded), or incomplete
Other options, such as --mem, are for clusters and are ignored.

example: $0 JOB=1:4 exp/log/count.JOB.log wc -l data/split4/JOB/utt2spk
USAGE
}

# Set `slot_count`, the maximum number of concurrent jobs, and `devices`, each slot's GPUs.
plan_slots() {
  local gpus=() gpus_per_job=${options[gpu]:-0} IFS=, index core_count
  devices=()
  if ((gpus_per_job)); then
    read -ra gpus <<<"${CUDA_VISIBLE_DEVICES-$(nvidia-smi --query-gpu=uuid --format=csv,noheader 2>/dev/null |
      grep ^GPU- | paste -sd, -)}"
    for ((index = 0; index + gpus_per_job <= ${#gpus[@]}; index += gpus_per_job)); do
      devices+=("${gpus[*]:index:gpus_per_job}")
    done
  fi
  slot_count=${options[max_jobs_run]:-${#devices[@]}}
  if ((!slot_count && first_job < last_job)); then
    # nproc would report OpenMP's thread limit instead of the core count.
    core_count=$(OMP_NUM_THREADS='' OMP_THREAD_LIMIT='' nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
    slot_count=$((core_count / threads))
  fi
  ((slot_count)) || slot_count=1
}

# Return 0 if --pick keeps the exit status in the job's existing log, and set `status` to it.
is_job_skipped() {
  [[ $pick != all && -f $job_log && $(tail -n 1 -- "$job_log") =~ ^#\ Ended\ \(code\ ([0-9]+)\) ]] || return
  status=${BASH_REMATCH[1]}
  [[ $pick == incomplete || $status == 0 ]]
}

record_status() { (($2 == 0)) || failures[$1]=$(describe_status "$2"); }

# start_job JOB SLOT. Jobs stay in the caller's process group, so a signal to that group reaches them.
start_job() {
  [[ $job_log != ?*/* || -d ${job_log%/*} ]] || mkdir -p -- "${job_log%/*}"
  {
    # When the whole group is signalled, stay alive as the job's parent, so that stop_jobs finds it.
    trap '' INT
    trap : HUP TERM
    ((${#devices[@]} == 0)) || export CUDA_VISIBLE_DEVICES=${devices[$2 % ${#devices[@]}]}
    run_job "$threads"
    echo "# Ended (code $status) at $end_time, elapsed time $elapsed_seconds seconds"
    exit "$status"
  } >"$job_log" 2>&1 &
  pids[$2]=$! job_numbers[$2]=$1
}

# Wait until a job has ended, and free the slots of all that have.
reap_jobs() {
  local slot running_count=${#pids[@]}
  while :; do
    for slot in "${!pids[@]}"; do
      kill -0 "${pids[slot]}" && continue
      wait "${pids[slot]}"
      record_status "${job_numbers[slot]}" $?
      unset "pids[slot]"
    done
    ((${#pids[@]} == running_count)) || return 0
    wait -n
  done
} 2>/dev/null

# suspend_tree PID...: stop each process before listing its children, so that none can fork. Appends to `process_tree`.
# shellcheck disable=SC2046,SC2317,SC2329
suspend_tree() {
  local pid
  for pid; do
    kill -STOP "$pid" || continue
    process_tree+=("$pid")
    suspend_tree $(cat /proc/"$pid"/task/*/children || pgrep -P "$pid")
  done
}

# Send SIGTERM to every descendant, and SIGKILL to those that remain after two seconds.
# shellcheck disable=SC2046,SC2317,SC2329
stop_jobs() {
  local process_tree=() attempt
  suspend_tree $(jobs -p)
  kill -TERM "${process_tree[@]}"
  kill -CONT "${process_tree[@]}"
  for ((attempt = 0; attempt < 40; attempt++)); do
    kill -0 "${process_tree[@]}" || return 0
    sleep 0.05
  done
  suspend_tree "${process_tree[@]}"
  kill -KILL "${process_tree[@]}"
} 2>/dev/null

parse_arguments "$@"
threads=${options[num_threads]:-1} pick=${options[pick]:-all} pids=() job_numbers=()
[[ $pick =~ ^(all|failed|incomplete)$ ]] || die "--pick is '$pick'. Choose from: all, failed, incomplete."
[[ ! ${options[num_threads]:-} ]] || export VOXMOOD_NUM_THREADS=$threads
plan_slots
trap_signals stop_jobs

for ((job = first_job; job <= last_job; job++)); do
  select_job "$job"
  if is_job_skipped; then
    record_status "$job" "$status"
    continue
  fi
  ((${#pids[@]} < slot_count)) || reap_jobs
  for ((free_slot = 0; ${pids[free_slot]:-0}; free_slot++)); do :; done
  start_job "$job" "$free_slot"
done
while ((${#pids[@]})); do reap_jobs; done
report_and_exit
