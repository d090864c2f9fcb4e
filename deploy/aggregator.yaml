# The aggregator behind TLS. It serves every file in deploy/collections, and reads its settings
# from deploy/.env. See docs/deployment.md.
services:
  aggregator:
    extends: { file: base.yaml, service: server }
    command: [sh, -c, "exec twocoins serve /collections/*.toml"]
    environment:
      TWOCOINS_TOKEN: ${TWOCOINS_TOKEN:?set it in deploy/.env to a random secret}
      TWOCOINS_TRUSTED_PROXIES: "1"
      TWOCOINS_WEBHOOK_URL: ${TWOCOINS_WEBHOOK_URL:-}
      # With a helper: the key file in the volume, and the token that its operator gave you.
      TWOCOINS_KEY: ${TWOCOINS_KEY:-}
      TWOCOINS_HELPER_TOKEN: ${TWOCOINS_HELPER_TOKEN:-}
    volumes:
      - ./collections:/collections:ro
      - aggregator-data:/data

  proxy:
    extends: { file: base.yaml, service: proxy }
    environment:
      AGGREGATOR_DOMAIN: ${AGGREGATOR_DOMAIN:?set it in deploy/.env to the DNS name of this host}

volumes:
  aggregator-data:
  certificates:
