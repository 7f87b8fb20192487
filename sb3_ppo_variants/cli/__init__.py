"""The ``ppo-variants`` command: argument parsing and printing only."""
