# A coordinator and three centres on generated data. Run directories appear under runs/compose/.
#   docker compose up                    # a private study
#   FEDASD_EXACT=1 docker compose up     # exact sums and FedAvg
#   FEDASD_STUDIES="facial abide" docker compose up
#   docker compose --profile gpu up --scale north=0    # north-gpu replaces north
# docs/deployment.md says how to run the same images at real centres.

x-hardened: &hardened
  cap_drop: [ALL]
  security_opt: ["no-new-privileges"]

x-demo: &demo
  FEDASD_STUDIES: "${FEDASD_STUDIES:-behavioral}"
  FEDASD_EXACT: "${FEDASD_EXACT:-}"

x-centre: &centre
  <<: *hardened
  environment: *demo
  image: fedasd-centre
  pull_policy: never
  depends_on: [prepare]
  healthcheck:
    test: [CMD, fedasd, centre, status, /state/centre]
    interval: 15s
    start_period: 120s

services:
  # Writes the generated data and unlocks the host's results directory, which Docker creates as root.
  # It is the one step that starts as root, and it has no network. It then drops root and idles,
  # because `--exit-code-from study` stops everything as soon as any container ends.
  prepare:
    <<: *hardened
    image: fedasd-centre
    pull_policy: never
    build:
      context: .
      dockerfile: clients/Dockerfile
      args: &base {BASE_IMAGE: "${FEDASD_BASE_IMAGE:-python:3.11-slim}"}
    user: root
    cap_add: [FOWNER, DAC_OVERRIDE, SETUID]
    network_mode: none
    healthcheck: {disable: true}
    command:
      - python
      - -c
      - |
        import os, signal, sys
        from pathlib import Path
        from fedasd.data.generated import write_datasets
        Path("/runs").chmod(0o777)
        for directory in Path("/generated").iterdir():
            if not (directory / "ready").exists():
                write_datasets(directory, directory.name, person_count=300, site_count=1)
                directory.chmod(0o755)
                (directory / "ready").touch()
        os.setuid(10001)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.pause()
    volumes:
      - north-data:/generated/north
      - south-data:/generated/south
      - west-data:/generated/west
      - ./runs/compose:/runs

  coordinator:
    <<: *hardened
    image: fedasd-coordinator
    pull_policy: never
    build: {context: ., dockerfile: server/Dockerfile, args: *base}
    command: [demo-coordinator, serve]
    volumes: ["coordinator:/state", "exchange:/exchange"]
    healthcheck:
      test: [CMD, fedasd, coordinator, status, /state/hub]
      interval: 15s
      start_period: 120s

  # Shares the coordinator's loopback, the only interface from which a run can be started.
  study:
    <<: *hardened
    image: fedasd-coordinator
    pull_policy: never
    command: [demo-coordinator, run]
    environment: *demo
    network_mode: "service:coordinator"
    depends_on: [coordinator, north, south, west]
    volumes: ["coordinator:/state", "./runs/compose:/runs"]
    healthcheck:
      test: [CMD, fedasd, coordinator, status, /state/hub]
      interval: 15s
      start_period: 120s

  north:
    <<: *centre
    command: [demo-centre, north]
    volumes: ["north-data:/data:ro", "north:/state", "exchange:/exchange"]
  # The centre north, with PyTorch's CUDA build and one GPU. It requires the NVIDIA Container Toolkit.
  north-gpu:
    <<: *centre
    profiles: [gpu]
    image: fedasd-centre-gpu
    build:
      context: .
      dockerfile: clients/Dockerfile
      args: {<<: *base, TORCH_INDEX_URL: ""}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
    command: [demo-centre, north]
    volumes: ["north-data:/data:ro", "north:/state", "exchange:/exchange"]
  south:
    <<: *centre
    command: [demo-centre, south]
    volumes: ["south-data:/data:ro", "south:/state", "exchange:/exchange"]
  west:
    <<: *centre
    command: [demo-centre, west]
    volumes: ["west-data:/data:ro", "west:/state", "exchange:/exchange"]

volumes:
  exchange:
  coordinator:
  north:
  south:
  west:
  north-data:
  south-data:
  west-data:
