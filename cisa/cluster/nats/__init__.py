"""The transport between machines: NATS JetStream. docs/cluster.md describes it."""
