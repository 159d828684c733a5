"""The run on disk: layout, durable writes, commits and lazy reads."""
