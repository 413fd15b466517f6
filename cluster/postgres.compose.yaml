# A results database. The password comes from PGPASSWORD, which `collector` and `analysis` read too:
#   read -rs PGPASSWORD && export PGPASSWORD
#   docker compose -f cluster/postgres.compose.yaml up -d --wait
#   export KERNELORACLE_DB=postgresql://oracle@localhost/oracle
name: kernel-oracle

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    shm_size: 1gb
    environment:
      POSTGRES_USER: oracle
      POSTGRES_DB: oracle
      POSTGRES_PASSWORD_FILE: /run/secrets/password
    secrets: [password]
    # Workers never connect. Set POSTGRES_BIND only if a driver or a reader is on another host.
    ports: ["${POSTGRES_BIND:-127.0.0.1}:5432:5432"]
    volumes: ["results:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, because the server that sets up a new database listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=oracle]
      interval: 5s
      retries: 12

secrets:
  password:
    environment: PGPASSWORD

volumes:
  results:
