"""From a table of rows to a sensor and its decoder. `engine.learn` is the entry."""
