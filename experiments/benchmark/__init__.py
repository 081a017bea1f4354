"""Time the same federated training on this project and its peers."""
