"""Techniques that attach to a model through ``extensions=``, and so stay off its constructor."""
