"""The one rollout loop and the one update loop, which every objective and engine uses."""
