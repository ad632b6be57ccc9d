# shellcheck shell=bash
# parse_options "NAMES" ARGS...
#
# Kaldi-style options. Each `--some-name value` whose name is in NAMES sets the variable some_name. All
# other arguments go into the array `python_arguments`: Python defines their defaults, help and validation.
# `--config FILE` reads options as name=value shell assignments; the command line takes precedence.
parse_options() {
  local names=" $1 " name value index
  local -a words=() file_options=()
  shift
  while [ $# -gt 0 ]; do
    case $1 in
      --*=*) words+=("${1%%=*}" "${1#*=}") ;;
      --config)
        [ -f "${2:-}" ] || die "--config: there is no file '${2:-}'. Check the path."
        while IFS= read -r -d '' value; do file_options+=("$value"); done < <(read_option_file "$2")
        shift
        ;;
      *) words+=("$1") ;;
    esac
    shift
  done
  set -- "${words[@]}"
  for ((index = ${#file_options[@]} - 2; index >= 0; index -= 2)); do
    name=${file_options[index]}
    # --set and --vectors accumulate; any other option in the file is overridden by a later occurrence.
    if [[ $name == --set || $name == --vectors || " ${*//_/-} " != *" $name "* ]]; then
      set -- "$name" "${file_options[index + 1]}" "$@"
    fi
  done
  python_arguments=()
  while [ $# -gt 0 ]; do
    name=${1#--}
    name=${name//-/_}
    if [[ $1 == --* && $names == *" $name "* ]]; then
      [ -n "${2:-}" ] || die "$1 needs a value."
      printf -v "$name" %s "$2"
      shift
    else
      python_arguments+=("$1")
    fi
    shift
  done
}

# read_option_file FILE: print the assignments in FILE as NUL-terminated options and values.
read_option_file() (
  text=$(tr -d '\r' <"$1")
  text=${text#$'\xef\xbb\xbf'}
  # shellcheck source=/dev/null
  . <(printf '%s\n' "$text")
  while read -r name; do
    printf -- '--%s\0%s\0' "${name//_/-}" "${!name}"
  done < <(sed -n 's/^[[:space:]]*\([a-z_][a-z0-9_]*\)=.*/\1/p' <<<"$text")
)
