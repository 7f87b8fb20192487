"""The policies and buffers that SB3 and sb3-contrib lack."""
