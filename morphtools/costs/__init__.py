"""What a model costs, as a function of how many channels it keeps."""
