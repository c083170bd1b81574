"""For each kind of prior: every component's evidence and posterior, given measurements."""
