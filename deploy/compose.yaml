# A cluster on one Docker engine. `make cluster` builds the image, starts this and logs you in.
# It heeds these variables:
#   SLACKTIDE_PUBLISH, SLACKTIDE_PUBLISH_HTTP, SLACKTIDE_PUBLISH_STANDBY
#       Where the server, its dashboard and the standby are published. The standby's dashboard is not.
#   SLACKTIDE_AGENT_CPUS, SLACKTIDE_AGENT_MEMORY
#       Each agent's limits. `make cluster` gives 2 cores if the engine has them.
#   SLACKTIDE_CONFIG
#       The file for the servers and the acquirer. All accounts must be able to read it.
#   SLACKTIDE_IMAGE, SLACKTIDE_POSTGRES_IMAGE
#       Images to use. With the first, none is built.
#   COMPOSE_PROJECT_NAME
#       For a second cluster.
# With another image or project name, change `image` or `network` under [acquirer.docker] to match.

x-service: &service
  image: ${SLACKTIDE_IMAGE:-slacktide}
  pull_policy: never
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-agent: &agent
  <<: *service
  # The agent is root in its container, and its tasks are not, so they cannot read its token.
  # It needs these to start, signal and measure them, and to keep their files.
  user: root
  cap_add: [CHOWN, DAC_OVERRIDE, FOWNER, KILL, SETGID, SETUID, SYS_PTRACE]
  entrypoint:
    - dumb-init
    - --single-child
    - --
    - sh
    - -ec
    # A volume starts as the property of the tasks' account.
    - |
      cd /var/lib/slacktide
      [ -O . ] || { chown -Rh root:root .; chmod 711 .; }
      exec slacktide "$$@"
    - sh
  # It takes its name from the container's host name, and its size from the container's limits.
  # All users' tasks share the image's one ordinary account, which is no person's.
  command: [agent, --leave-on-exit, --run-as, slacktide, --work-dir, /var/lib/slacktide]
  cpus: ${SLACKTIDE_AGENT_CPUS:-1}
  mem_limit: ${SLACKTIDE_AGENT_MEMORY:-4g}
  environment:
    SLACKTIDE_HOME: /var/lib/slacktide-node
    SLACKTIDE_SERVER: ${SLACKTIDE_HEADS:-rm:7450}
  stop_grace_period: 30s
  depends_on: [rm, node-token]

services:
  rm: &server
    <<: *service
    hostname: rm
    command: [server, --listen, "0.0.0.0:7450", --config, /etc/slacktide.toml]
    ports:
      - ${SLACKTIDE_PUBLISH:-127.0.0.1:7450}:7450
      - ${SLACKTIDE_PUBLISH_HTTP:-127.0.0.1:7460}:7460
    volumes:
      - rm:/var/lib/slacktide
      - postgres:/var/lib/postgresql:ro
      - ${SLACKTIDE_CONFIG:-./compose.toml}:/etc/slacktide.toml:ro

  standby:
    <<: *server
    profiles: [failover]
    hostname: standby
    ports: ["${SLACKTIDE_PUBLISH_STANDBY:-127.0.0.1:7451}:7450"]
    volumes:
      - standby:/var/lib/slacktide
      - postgres:/var/lib/postgresql:ro
      - ${SLACKTIDE_CONFIG:-./compose.toml}:/etc/slacktide.toml:ro
    # So that rm leads first, and leaves the tokens in its home.
    depends_on:
      node-token: {condition: service_completed_successfully}

  # It has no network, so no task can reach it. The servers use the socket in its volume.
  postgres:
    <<: *service
    profiles: [failover]
    image: ${SLACKTIDE_POSTGRES_IMAGE:-postgres:15}
    pull_policy: missing
    user: postgres
    network_mode: none
    environment:
      PGDATA: /var/lib/postgresql/journal
      PGHOST: /var/lib/postgresql
    entrypoint: [sh, -ec]
    command:
      - |
        cd /usr/lib/postgresql/*/bin
        [ -e $$PGDATA/PG_VERSION ] || ./initdb --username=slacktide --auth=trust --encoding=UTF8
        exec ./postgres -h '' -k $$PGHOST
    healthcheck:
      test: /usr/lib/postgresql/*/bin/pg_isready --username=slacktide --dbname=postgres
      interval: 2s
      start_period: 2m
    stop_signal: SIGINT
    volumes: ["postgres:/var/lib/postgresql"]

  # Runs once. Agents never see the server's home, and only root may read their copy of the token.
  node-token:
    <<: *service
    restart: "no"
    user: root
    cap_add: [CHOWN, DAC_OVERRIDE]
    network_mode: none
    entrypoint: [dumb-init, sh, -ec]
    command:
      - |
        until [ -e /var/lib/slacktide/node.json ]; do sleep 0.2; done
        cd /var/lib/slacktide-node
        chown root:root .
        cp /var/lib/slacktide/node.json partial
        mv partial node.json
    volumes: ["rm:/var/lib/slacktide:ro", "node-token:/var/lib/slacktide-node"]
    depends_on: [rm]

  n1:
    <<: *agent
    hostname: n1
    volumes: ["n1:/var/lib/slacktide", "node-token:/var/lib/slacktide-node:ro"]

  n2:
    <<: *agent
    hostname: n2
    volumes: ["n2:/var/lib/slacktide", "node-token:/var/lib/slacktide-node:ro"]

  n3:
    <<: *agent
    hostname: n3
    volumes: ["n3:/var/lib/slacktide", "node-token:/var/lib/slacktide-node:ro"]

  acquirer:
    <<: *service
    profiles: [acquirer]
    command: [acquirer, --config, /etc/slacktide.toml]
    # The engine's socket is as good as root on its host anyway, and its group varies.
    user: root
    cap_add: [DAC_OVERRIDE]
    environment:
      SLACKTIDE_SERVER: rm:7450
    volumes:
      - rm:/var/lib/slacktide:ro
      - acquirer:/var/lib/slacktide-acquirer
      - ${SLACKTIDE_CONFIG:-./compose.toml}:/etc/slacktide.toml:ro
      - /var/run/docker.sock:/var/run/docker.sock
    # Makes it delete its nodes.
    stop_signal: SIGQUIT
    stop_grace_period: 30s
    depends_on: [rm]

volumes:
  rm:
  standby:
  postgres:
  node-token:
  n1:
  n2:
  n3:
  acquirer:
