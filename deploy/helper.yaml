# A helper behind TLS, for other projects' aggregators. It reads its settings from deploy/.env.
# See docs/helper.md.
services:
  helper:
    extends: { file: base.yaml, service: server }
    command: [twocoins, helper, --key, helper.key]
    environment:
      # A separate name, because an aggregator on this host has its own TWOCOINS_HELPER_TOKEN.
      TWOCOINS_HELPER_TOKEN: ${HELPER_ACCEPTED_TOKENS:?set it in deploy/.env to a random secret}
    volumes:
      # The key and its replay protection. Never restore this volume from a backup or snapshot.
      - helper-data:/data

  proxy:
    extends: { file: base.yaml, service: proxy }
    environment:
      HELPER_DOMAIN: ${HELPER_DOMAIN:?set it in deploy/.env to the DNS name of this host}

volumes:
  helper-data:
  certificates:
