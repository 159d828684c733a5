"""One adapter a library. Each translates; none holds storage logic."""
