#!/usr/bin/env bash
usage="Usage: $0 CONFIG CHECKPOINT GPUS [flags of test.py]"
exec bash "$(dirname "$0")/_launch.sh" test.py "${3:?$usage}" "$1" "$2" "${@:4}"
