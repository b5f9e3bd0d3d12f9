#!/usr/bin/env bash
# Builds the images, runs every built-in study in real containers, private and then exact.
set -euo pipefail
cd "$(dirname "$0")/../.."
export FEDASD_STUDIES="behavioral facial merged abide abide-attention abide-anatomy abide-differences"
export COMPOSE_PROJECT_NAME=fedasd-test
compose=(docker compose)
command -v docker-compose >/dev/null && compose=(docker-compose)

if [[ ${DOCKER_HOST:-} ]] && command -v podman >/dev/null; then
  # Podman's Docker API has no BuildKit, so Podman builds.
  wheel_options=()
  [[ -d ${PIP_FIND_LINKS:-} ]] && wheel_options=(-v "$PIP_FIND_LINKS:/wheels:ro")
  # A local wheel of the CPU build replaces PyTorch's index.
  if compgen -G "${PIP_FIND_LINKS:-}/torch-*+cpu-*.whl" >/dev/null; then
    wheel_options+=(--build-arg TORCH_INDEX_URL=)
  fi
  for pair in clients:centre server:coordinator; do
    podman build --quiet --format docker --network host "${wheel_options[@]}" \
      --build-arg "BASE_IMAGE=${FEDASD_BASE_IMAGE:-python:3.11-slim}" \
      -f "${pair%:*}/Dockerfile" -t "fedasd-${pair#*:}" .
  done
else
  "${compose[@]}" build
fi

run_in_container() { "${compose[@]}" exec -T "$@"; }

# The manual's steps: one command for each steward, and no file edited.
propose_and_run() {
  local run_name=$1 id
  shift
  id=$(run_in_container coordinator fedasd coordinator propose /state/hub behavioral --purpose "A test" \
    --centres north,south,west --set privacy.epsilon=2 "$@" | sed -n 's/^Proposal \([0-9a-f]*\):.*/\1/p')
  for centre in north south west; do
    echo y | run_in_container $centre fedasd centre approve /state/centre "$id" | tail -1
  done
  run_in_container coordinator fedasd coordinator run /state/hub "$id" --out "/state/runs/$run_name" | tail -4
}

test_proposal_workflow() {
  for service in coordinator north; do
    run_in_container $service python -c 'import torch; assert torch.version.cuda is None, torch.__version__'
  done
  run_in_container north fedasd centre check /state/centre
  propose_and_run prediction
  run_in_container west fedasd centre init /state/east --name east --coordinator coordinator:8443 \
    --data answers=/data/questionnaire.csv
  run_in_container west cat /state/east/east.card | run_in_container coordinator sh -c \
    'cat >/tmp/east.card && fedasd coordinator admit /state/hub /tmp/east.card'
  propose_and_run differences --set analysis.kind=associate
  run_in_container coordinator fedasd coordinator remove /state/hub east
  [[ $(run_in_container coordinator fedasd coordinator runs /state/hub | grep -cx '  finished') == 9 ]]
  run_in_container north sh -c 'sleep 15 && ls /state/centre/results/behavioral-*/report.html'
}

trap '"${compose[@]}" down --volumes --timeout 5' EXIT
expected_epsilon=6.09  # the composed epsilon of seven studies at 2; nine come to 7.08
for FEDASD_EXACT in 0 1; do
  export FEDASD_EXACT
  "${compose[@]}" up --detach --no-build
  "${compose[@]}" wait study || { "${compose[@]}" logs; exit 1; }
  for service in coordinator north south west; do
    [[ $("${compose[@]}" exec -T $service id -u) == 10001 ]]
  done
  # The ledger persists when the containers are recreated.
  "${compose[@]}" exec -T north fedasd centre status /state/centre | grep "= $expected_epsilon spent of 8"
  if "${compose[@]}" exec -T north touch /data/x 2>/dev/null; then
    echo "A centre can write to its data" && exit 1
  fi
  "${PYTHON:-python}" -m tests.deploy.compose_results "$(ls -d runs/compose/* | tail -1)" $FEDASD_EXACT
  [[ $FEDASD_EXACT == 1 ]] || test_proposal_workflow
  "${compose[@]}" down --timeout 5
  expected_epsilon=7.08
done

# In attached mode, which the manual uses, the results must reach standard output.
FEDASD_EXACT=0 FEDASD_STUDIES=behavioral "${compose[@]}" up --no-build --exit-code-from study 2>&1 |
  grep 'AUC within sites (95%)'
