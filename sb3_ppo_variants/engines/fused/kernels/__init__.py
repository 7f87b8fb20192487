"""The compiled code. Everything here works on plain arrays, allocates little and checks no bounds."""
