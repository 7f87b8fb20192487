# Stable-Baselines3's defaults for every env, for suites that must not use a tuned entry.
default:
