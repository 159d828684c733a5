"""The `tracestore` command."""
