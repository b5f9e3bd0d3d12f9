#!/bin/sh
# The coordinator of docker-compose.yml: `demo-coordinator serve`, or `demo-coordinator run`.
set -eu
coordinator_directory=/state/hub
# Podman cannot attach to a container that shares another's network, so the coordinator tails this.
log_file=/state/study.log

if [ "$1" = run ]; then
  case ${FEDASD_EXACT:-0} in 0 | false | no) exact=false ;; *) exact=true ;; esac
  umask 000  # so that the host's user can delete the results
  timestamp=$(date -u +%Y%m%d-%H%M%S)
  trap 'sleep 2' EXIT  # for the coordinator to show the last lines
  until fedasd coordinator status $coordinator_directory >/dev/null 2>&1; do sleep 1; done
  for study in $FEDASD_STUDIES; do
    case $exact:$study in
      true:*) set -- ;;
      # At ε = 2, the noise hides how the generated covariates vary within their default ranges.
      *:abide-differences) set -- --set privacy.epsilon=2 --set 'data.ranges={ motion = [0, 0.3], age = [0, 50] }' ;;
      *) set -- --set privacy.epsilon=2 ;;
    esac
    fedasd coordinator run $coordinator_directory "$study" "$@" --out "/runs/$timestamp/$study" >>$log_file 2>&1
  done
  exit
fi

: >$log_file
tail -f $log_file &
[ -d $coordinator_directory ] || fedasd coordinator init $coordinator_directory --host coordinator
cp $coordinator_directory/ca.pem /exchange/.ca && mv /exchange/.ca /exchange/ca.pem
until [ "$(ls /exchange/*.card 2>/dev/null | wc -l)" -eq 3 ]; do sleep 1; done
fedasd coordinator admit $coordinator_directory /exchange/*.card
exec fedasd coordinator serve $coordinator_directory
