"""The Stable-Baselines3 face: the algorithm classes, their arguments, logs and files."""
