"""RL Zoo's config format: reading, checking and resolving it, without running any of it."""
