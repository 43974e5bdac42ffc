"""What to train on, and with which loss."""
