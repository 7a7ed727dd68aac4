"""Loading compiled code and calling it on a user's tensors."""
