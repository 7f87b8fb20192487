"""The torch engine: the policy's own methods and autograd, on any device."""
