"""What quantizing cost: the error in the weights, and in what the model computes."""
