#!/usr/bin/env bash
usage="Usage: $0 CONFIG GPUS [flags of train.py]"
exec bash "$(dirname "$0")/_launch.sh" train.py "${2:?$usage}" "$1" "${@:3}"
