"""How a file's flat inputs and outputs map to the model's arguments and results."""
