#!/usr/bin/env bash
# AVEC 2014 (depression, BDI-II). A visit is one bag, with the parts Freeform and Northwind.
# shellcheck source=utils/common.sh
. "$(dirname -- "$(realpath -- "$0")")/../utils/common.sh"

python_command prepare avec2014 "$@"
