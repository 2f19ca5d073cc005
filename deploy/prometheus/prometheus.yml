# For a Prometheus on the head node. docs/operating/watching.md says how to make the token.
global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: slacktide
    authorization:
      credentials_file: token
    static_configs:
      # With failover, list every server.
      - targets: ["127.0.0.1:7460"]
    # A server that listens beyond loopback speaks TLS. Its own certificate has this name.
    # With a certificate of yours, give the host of the link that `slacktide dashboard` prints.
    # scheme: https
    # tls_config: {ca_file: authority.pem, server_name: slacktide}
