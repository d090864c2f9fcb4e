# The services that aggregator.yaml and helper.yaml extend. Do not run this file.
services:
  server:
    build: ..
    restart: unless-stopped
    stop_grace_period: 15s  # On SIGTERM, reads get 10 s.
    cap_drop: [ALL]

  proxy:
    image: caddy:2
    restart: unless-stopped
    ports: ["80:80", "443:443"]
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data

volumes:
  certificates:
