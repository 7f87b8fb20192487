"""From a config to a run, a sweep and a report. There is one way to train, shared by all."""
