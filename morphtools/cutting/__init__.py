"""Makes one cut of a model that has been analysed."""
